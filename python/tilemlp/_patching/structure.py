"""What the sizes of a module's linear layers allow it to be, before any of it is run."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from tilemlp._tracing.tracer import PACKED_LAYOUTS

_NAMED_LIKE_AN_MLP = re.compile(r"mlp|feed_?forward|ffn", re.IGNORECASE)

Sizes = dict[str, tuple[int, int]]  # in and out of each linear layer, by its dotted name


class Structure(NamedTuple):
    linears: tuple[str, ...]  # the projections, then down
    hidden: int
    units: int
    outputs: int  # a bundle needs it to equal hidden
    layouts: tuple[str, ...]


def is_named_like_an_mlp(module: nn.Module) -> bool:
    return _NAMED_LIKE_AN_MLP.search(type(module).__name__) is not None


def is_stacked(layer: nn.Module) -> bool:
    """As torchtitan's gate and up: a weight of `[2, I, H]`, and a result of `[..., 2, I]`."""
    weight = layer._parameters.get("weight")
    return isinstance(weight, Tensor) and weight.dim() == 3 and weight.shape[0] == 2


def linear_sizes(module: nn.Module | None) -> tuple[int, int] | None:
    """(in, out) of anything that stands for a linear layer. Hugging Face's Conv1D has nx and nf."""
    if module is None:
        return None
    for names in (("in_features", "out_features"), ("nx", "nf")):
        first, second = (getattr(module, name, None) for name in names)
        if isinstance(first, int) and isinstance(second, int) and min(first, second) > 0:
            if isinstance(module, nn.Linear):
                return first, 2 * module.weight.shape[1] if is_stacked(module) else second
            # Some MLPs state their sizes under the same names.
            is_chain = sum(linear_sizes(child) is not None for child in module.children()) > 1
            return None if is_chain else (first, second)
    return None


def parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules beneath it, but not those inside a linear layer, such as its adapters."""
    for name, child in module._modules.items():
        if child is not None:
            yield prefix + name, child
            if linear_sizes(child) is None:
                yield from parts(child, f"{prefix}{name}.")


def own_linears(module: nn.Module) -> Sizes:
    return {name: size for name, child in module._modules.items() if (size := linear_sizes(child))}


def all_linears(module: nn.Module) -> Sizes:
    return {name: size for name, part in parts(module) if (size := linear_sizes(part))}


def _fitting(sizes: Sizes, down: str, hidden: int) -> Iterator[Structure]:
    (units, outputs), others = sizes[down], [name for name in sizes if name != down]
    first = {sizes[name] for name in others}
    if first == {(hidden, units)}:
        layout = "separate" if len(others) == 2 else "ungated"
        yield Structure((*others, down), hidden, units, outputs, (layout,))
    elif first == {(hidden, 2 * units)} and len(others) == 1:
        yield Structure((*others, down), hidden, units, outputs, PACKED_LAYOUTS)


def _fits(sizes: Sizes) -> list[Structure]:
    """The last layer is the likeliest to be down, so that comes first."""
    if len(sizes) not in (2, 3):
        return []
    return [one for down in reversed(sizes) for one in _fitting(sizes, down, sizes[down][1])]


def direct(module: nn.Module) -> list[Structure]:
    """Those in which the linear layers are its own children."""
    return _fits(own_linears(module))


def nested(module: nn.Module) -> list[Structure]:
    """Those in which some lie deeper, as in diffusers' FeedForward. That may change the width."""
    sizes = all_linears(module)
    if sizes == own_linears(module):
        return []
    if len(sizes) == 2 and is_named_like_an_mlp(module):
        first, last = sizes
        return list(_fitting(sizes, last, sizes[first][0])) or _fits(sizes)
    return _fits(sizes)
