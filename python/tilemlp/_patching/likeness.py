"""Tells when two modules must compute the same thing, so that only one need be examined.

They are alike if they are built alike and agree in every attribute that the forward was seen to
read. So a layer's number, or a wrapper's bookkeeping, sets no module apart unless it is used.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from tilemlp._patching import standin, structure

Result = TypeVar("Result")
Reads = Mapping[str, set[str]]  # the names of attributes, by the dotted name of their module

_MAX_DEPTH = 6
_ABSENT = object()


def _outline(module: nn.Module) -> tuple[Any, ...]:
    if sizes := structure.linear_sizes(module):
        return sizes, structure.is_stacked(module)
    tensors = tuple(
        (name, getattr(value, "ds_shape", value.shape), value.dtype)
        for name, value in standin.attributes(module).items()
        if isinstance(value, Tensor)
    )
    children = module._modules.items()
    outlines = tuple((name, None if one is None else _outline(one)) for name, one in children)
    return standin.kind_of(module), tensors, outlines


def _contents(value: Any, owner: nn.Module) -> list[Any] | None:
    """What decides how a value behaves, or None if only the same object surely behaves so."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, None if value.__self__ is owner else value.__self__]
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = value.__defaults__, value.__kwdefaults__
        return [id(value.__code__), id(value.__globals__), defaults, cells]
    kind: Any = type(value)
    is_only_a_dict = kind.__new__ is object.__new__ and not getattr(kind, "__slots__", ())
    if is_only_a_dict and hasattr(value, "__dict__") and not isinstance(value, nn.Module):
        return [vars(value)]
    return None


def _same(first: Any, second: Any, owners: tuple[nn.Module, nn.Module], depth: int = 0) -> bool:
    if first is second:
        return True
    if type(first) is not type(second) or depth > _MAX_DEPTH:
        return False
    if isinstance(first, int | float | str):
        return first == second
    ours, theirs = _contents(first, owners[0]), _contents(second, owners[1])
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    return all(_same(*pair, owners, depth + 1) for pair in zip(ours, theirs, strict=True))


def _agree(first: nn.Module, second: nn.Module, reads: Reads) -> bool:
    for path, names in reads.items():
        owners = first.get_submodule(path), second.get_submodule(path)
        ours, theirs = map(standin.attributes, owners)
        for name in names:
            values = ours.get(name, _ABSENT), theirs.get(name, _ABSENT)
            # A stand-in's tensors have only the shapes of the real ones.
            if not isinstance(values[0], Tensor) and not _same(*values, owners):
                return False
    return True


class Memo(Generic[Result]):
    """It goes out of date when a module, a class or a global changes, so keep it for one walk."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[tuple[nn.Module, Reads, Result]]] = {}

    def find(self, module: nn.Module, forward: Callable[..., Any]) -> Result | None:
        known = self._known.get((forward, _outline(module)), [])
        return next((result for one, reads, result in known if _agree(one, module, reads)), None)

    def add(
        self, module: nn.Module, forward: Callable[..., Any], reads: Reads, result: Result
    ) -> None:
        self._known.setdefault((forward, _outline(module)), []).append((module, reads, result))
