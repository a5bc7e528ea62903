"""A transformer's MLP in bounded memory: `tilemlp.patch(model)`."""

from tilemlp._gather import quantize_gather
from tilemlp._generated import mlp
from tilemlp._generic import tiled
from tilemlp._module import MLP
from tilemlp._patch import patch, unpatch
from tilemlp._report import Report

__version__ = "0.1.0"
__all__ = ["MLP", "Report", "mlp", "patch", "quantize_gather", "tiled", "unpatch"]
