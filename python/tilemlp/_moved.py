"""The earlier names of modules that have moved. A pickle finds classes and functions by them."""

import importlib
import sys

_PLACES = {
    "_forward": "_patching.forward",
    "_gather": "_gathering.quantize",
    "_gather_weight": "_gathering.weight",
    "_generated": "_paths.generated",
    "_generic": "_paths.generic",
    "_patch": "_patching.patch",
    "_recognise": "_patching.recognise",
    "_report": "_patching.report",
}


def register() -> None:
    for earlier, place in _PLACES.items():
        sys.modules[f"tilemlp.{earlier}"] = importlib.import_module(f"tilemlp.{place}")
