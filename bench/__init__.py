"""tilemlp beside its peers and the bare products. `python -m bench --help` lists the commands."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Measure this checkout's binding, whatever else is installed.
sys.path.insert(0, str(ROOT / "python"))
