"""A transformer's MLP in bounded memory: `tilemlp.patch(model)`."""

from tilemlp import _moved
from tilemlp._gathering.quantize import quantize_gather
from tilemlp._module import MLP
from tilemlp._patching.patch import patch, unpatch
from tilemlp._patching.precompile import precompile
from tilemlp._patching.report import Report
from tilemlp._paths.generated import mlp
from tilemlp._paths.generic import tiled
from tilemlp._paths.routed import experts

__version__ = "0.1.0"
__all__ = [
    "MLP",
    "Report",
    "experts",
    "mlp",
    "patch",
    "precompile",
    "quantize_gather",
    "tiled",
    "unpatch",
]

_moved.register()
