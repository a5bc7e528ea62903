"""The options that every entry point takes: how to tile, and what to keep."""

import functools
from typing import NamedTuple

import torch

from tilemlp import _capi as capi
from tilemlp import _generator

Size = int | str  # bytes, or the likes of "512MiB"

_ANY_LAYER = {"name": "options", "hidden": 8, "intermediate": 8, "activation": "relu"}


class Policy(NamedTuple):
    kind: int  # a capi.TileKind
    value: int
    keep: int


def read_policy(
    budget: Size | None,
    rows: int | None,
    count: int | None,
    keep: Size | None = None,
    compute: str | None = None,
) -> Policy:
    return Policy(*_read_constant(budget, rows, count, keep, compute))


@torch.compiler.assume_constant_result
def _read_constant(*values: Size | None) -> tuple[int, int, int]:
    options = dict(zip(("budget", "rows", "count", "keep", "compute"), values, strict=True))
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int | float | str | None):
            raise TypeError(f"tilemlp: {name} cannot be a {type(value).__name__}: {value!r}")
    return _read(**options)


@functools.lru_cache(maxsize=256)
def _read(keep: Size | None, compute: str | None, **tile: Size | None) -> tuple[int, int, int]:
    """The generator reads the values, so they mean exactly what they mean in a spec."""
    if compute is not None:
        raise NotImplementedError(
            f"tilemlp: compute={compute!r} is not available: this version has no FP8, and "
            "computes in the weights' type or autocast's; leave compute out"
        )
    given = {name: value for name, value in tile.items() if value is not None}
    if len(given) > 1:
        raise ValueError(f"tilemlp: give one of budget, rows and count, not {' and '.join(given)}")
    spec = _generator.load(_ANY_LAYER | {"tile": given or "auto", "keep": keep})
    kept = int({"none": capi.KEEP_NONE, "all": capi.KEEP_ALL}.get(spec.keep, spec.keep))
    for name in given:
        return int(capi.TileKind[name.upper()]), int(spec.tile[name]), kept
    return int(capi.TileKind.AUTO), 0, kept
