"""The options that every entry point takes: how to tile, what to keep, and what to compute in."""

import functools
from typing import NamedTuple

import torch

from tilemlp import _capi as capi
from tilemlp._building import generator

Size = int | str  # bytes, or the likes of "512MiB"

_ANY_LAYER = {"name": "options", "hidden": 16, "intermediate": 16, "activation": "relu"}


class Policy(NamedTuple):
    kind: int  # a capi.TileKind
    value: int
    keep: int
    fp8: bool = False


def read_policy(
    budget: Size | None,
    rows: int | None,
    count: int | None,
    keep: Size | None = None,
    compute: str | None = None,
) -> Policy:
    return Policy(*_read_constant(budget, rows, count, keep, compute))


@torch.compiler.assume_constant_result
def _read_constant(*values: Size | None) -> tuple[int, int, int, bool]:
    options = dict(zip(("budget", "rows", "count", "keep", "compute"), values, strict=True))
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int | float | str | None):
            raise TypeError(f"tilemlp: {name} cannot be a {type(value).__name__}: {value!r}")
    return _read(**options)


@functools.lru_cache(maxsize=256)
def _read(
    keep: Size | None, compute: str | None, **tile: Size | None
) -> tuple[int, int, int, bool]:
    """The generator reads the values, so they mean exactly what they mean in a spec."""
    given = {name: value for name, value in tile.items() if value is not None}
    if len(given) > 1:
        raise ValueError(f"tilemlp: give one of budget, rows and count, not {' and '.join(given)}")
    spec = generator.load(_ANY_LAYER | {"tile": given or "auto", "keep": keep, "compute": compute})
    kept = int({"none": capi.KEEP_NONE, "all": capi.KEEP_ALL}.get(spec.keep, spec.keep))
    fp8 = spec.compute == "fp8"
    for name in given:
        return int(capi.TileKind[name.upper()]), int(spec.tile[name]), kept, fp8
    return int(capi.TileKind.AUTO), 0, kept, fp8
