"""The Python state that a block can reach, copied so that changes can be noticed and undone."""

import contextlib
import functools
import operator
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tilemlp import _sharding

_CONTAINERS = (OrderedDict, dict, list, set, deque)
_SCALARS = (int, float, str, type(None), torch.dtype, torch.device)
_OWN_VALUES = (*_SCALARS, nn.Module, Tensor)
_LONGEST = 10_000  # a longer container is data rather than a setting, and is not copied
_DEPTH = 4  # for example: a hook, its closure, an object in that, the object's list


def _own_entries(table: dict[Any, Any]) -> dict[Any, Any]:
    if "ds_id" not in table:
        return table
    return {key: value for key, value in table.items() if not _sharding.is_bookkeeping(key)}


def _contents(holder: Any) -> list[Any]:
    """Of a container, or of a closure's cell. A dictionary's keys come before its values."""
    if isinstance(holder, dict):
        holder = _own_entries(holder)
        return [*holder, *holder.values()]
    if isinstance(holder, CellType):
        with contextlib.suppress(ValueError):
            return [holder.cell_contents]
        return []
    return list(holder)


def _fill(holder: Any, contents: list[Any]) -> None:
    if isinstance(holder, dict):
        half = len(contents) // 2
        entries = dict(zip(contents[:half], contents[half:], strict=True))
        if "ds_id" in holder:
            entries |= {key: one for key, one in holder.items() if _sharding.is_bookkeeping(key)}
        if list(holder) != list(entries):
            holder.clear()
        holder.update(entries)
    elif isinstance(holder, CellType):
        for value in contents:
            holder.cell_contents = value
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)


def is_same(first: object, second: object) -> bool:
    if first is second:
        return True
    return isinstance(first, _SCALARS) and type(first) is type(second) and first == second


def _are_same(first: list[Any], second: list[Any]) -> bool:
    if len(first) != len(second):
        return False
    return all(map(operator.is_, first, second)) or all(map(is_same, first, second))


class Snapshot:
    """Shallow copies of some containers."""

    def __init__(self, holders: Iterable[Any]) -> None:
        holders = list(holders)
        self._empty = [holder for holder in holders if not holder]  # as most of a module's are
        self._copies = [(holder, _contents(holder)) for holder in holders if holder]

    def _changed(self) -> list[tuple[Any, list[Any]]]:
        changed = [(one, old) for one, old in self._copies if not _are_same(old, _contents(one))]
        return changed + [(holder, []) for holder in filter(None, self._empty)]

    def has_changed(self) -> bool:
        return bool(self._changed())

    def new_values(self) -> list[Any]:
        return [
            value
            for holder, old in self._changed()
            for value in _contents(holder)
            if not any(value is was for was in old)
        ]

    def restore(self) -> None:
        for holder, old in self._changed():
            _fill(holder, old)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        changed = self._changed()
        present = Snapshot(holder for holder, _ in changed)
        for holder, old in changed:
            _fill(holder, old)
        try:
            yield
        finally:
            present.restore()


def tensors_of(module: nn.Module) -> list[Tensor]:
    """FSDP1 sets new views of its flat parameter for each pass, as ordinary attributes."""
    return [
        value
        for part in module.modules()
        for table in (vars(part), part._parameters, part._buffers)
        for key, value in table.items()
        if isinstance(value, Tensor) and key != _sharding.FLAT_PARAMETER
    ]


def held_by(module: nn.Module | None) -> tuple[list[Any], list[Any]]:
    """The containers that are a module's own, and the functions and other objects in them."""
    parts = [] if module is None else list(module.modules())
    holders: list[Any] = [vars(part) for part in parts]
    others: list[Any] = list({getattr(type(part), "forward", None) for part in parts})
    seen = set(map(id, holders))
    for holder in holders:  # which grows meanwhile
        if not holder:
            continue
        for value in _own_entries(holder).values() if isinstance(holder, dict) else holder:
            if type(value) in _CONTAINERS and not value:
                holders.append(value)
            elif isinstance(value, _CONTAINERS):
                if len(value) <= _LONGEST and id(value) not in seen:
                    seen.add(id(value))
                    holders.append(value)
            elif not isinstance(value, _OWN_VALUES):
                others.append(value)
    return holders, others


def _is_opaque(value: object) -> bool:
    """What the frameworks keep for themselves is not the block's state."""
    if isinstance(value, (*_SCALARS, Tensor, type, ModuleType)):
        return True
    origin = value.__module__ if isinstance(value, FunctionType) else type(value).__module__
    return str(origin).partition(".")[0] in ("torch", "tilemlp", "deepspeed")


def _inside(value: Any) -> tuple[Any, Iterable[Any]]:
    """The container that `value` is or has, if any, and the objects that it leads to."""
    if isinstance(value, CellType) or (isinstance(value, _CONTAINERS) and len(value) <= _LONGEST):
        return value, _contents(value)
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return value.__globals__, [*(value.__closure__ or ()), *(value.__defaults__ or ()), *named]
    if isinstance(value, MethodType):
        return None, [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return None, [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, tuple):
        return None, value[:_LONGEST]
    table = getattr(value, "__dict__", None)
    return (table, table.values()) if isinstance(table, dict) else (None, ())


def reach(values: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each object within a few steps of these objects and functions, and its container if any."""
    seen: set[int] = set()
    for _ in range(_DEPTH):
        following: list[Any] = []
        for value in values:
            if id(value) not in seen and len(seen) < _LONGEST and not _is_opaque(value):
                seen.add(id(value))
                holder, inner = _inside(value)
                following += inner
                yield value, holder
        values = following


def reached_from(values: Iterable[Any]) -> list[Any]:
    """The containers of what `reach` finds."""
    return list({id(one): one for _, one in reach(values) if one is not None}.values())
