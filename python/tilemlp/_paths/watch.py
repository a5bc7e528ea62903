"""Watches the operators that one tile of a block runs.

Whatever state a block reads, from its module, a closure or a global, reaches the result only
through those operators and their arguments. So two runs with equal traces compute the same thing.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

Memory = StorageWeakRef | int  # a tensor without a storage stands for itself, by its id

_COLLECTIVES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd")
_LITERALS = (int, str, complex, type(None), torch.dtype, torch.device, torch.memory_format)
_INNER = "a tensor that the block made, or a view"


class Unrepeatable(Exception):
    """The block cannot be run in tiles, and then again. The text completes "because ..."."""


def _leaves(value: Any) -> Iterator[Any]:
    """A tensor that only wraps others gives those."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        yield from _leaves([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    else:
        yield value


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def _memory(tensor: Tensor) -> Memory:
    """The weak reference keeps its address from being used again."""
    return StorageWeakRef(tensor.untyped_storage()) if torch._C._has_storage(tensor) else id(tensor)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def random_state(device: torch.device) -> list[Tensor]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


class _Outside:
    """A tensor that the block did not make, as it was when the block read it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, _version(tensor)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Outside) or self.version != _version(self.tensor):
            return False
        mine, theirs = self.tensor, other.tensor
        return mine is theirs or (mine.device == theirs.device and mine.equal(theirs))

    def __repr__(self) -> str:
        return f"<a tensor of shape {tuple(self.tensor.shape)}, version {self.version}>"


class Call(NamedTuple):
    operator: str
    arguments: list[object]

    def __str__(self) -> str:
        shown = ("_" if one is _INNER else repr(one) for one in self.arguments)
        return f"{self.operator}({', '.join(shown)})"


class Watch(TorchDispatchMode):
    """Records a tile's operators, and stops before one whose effect would outlast the tile."""

    supports_higher_order_operators = True

    def __init__(self, tile: Tensor, listed: Sequence[Tensor]) -> None:
        super().__init__()
        self.problem: str | None = None  # for a block that swallows the exception
        self.reads_values = False  # into Python, where they may decide what the block does next
        self._device = tile.device
        self._listed = {_memory(one) for one in _tensors(listed)}
        self._listed_ids = {id(one) for one in _tensors(listed)}
        self._made: set[Memory] = set()
        self._from_tokens = {_memory(tile)}
        self._results = {id(tile): (weakref.ref(tile), _memory(tile))}
        self._log: list[tuple[Call, set[Memory], set[Memory]]] = []  # with its reads and writes
        self._is_paused = False

    def refuse(self, problem: str) -> NoReturn:
        self.problem = problem
        raise Unrepeatable(problem)

    def _written(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> set[Memory]:
        schema = getattr(func, "_schema", None)
        if schema is None or not schema.is_mutable:
            return set()
        given = dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs
        names = [one.name for one in schema.arguments if one.alias_info and one.alias_info.is_write]
        tensors = _tensors([given.get(name) for name in names])
        if torch.Tag.inplace_view in func.tags and all(map(self._is_result, tensors)):
            return set()  # such as `t_`, which leaves the memory as it is
        return set(map(_memory, tensors))

    def _is_result(self, tensor: Tensor) -> bool:
        entry = self._results.get(id(tensor))
        return entry is not None and entry[0]() is tensor

    def _describe(self, leaf: Any) -> object:
        if isinstance(leaf, Tensor):
            if id(leaf) in self._listed_ids:
                return _Outside(leaf)
            # Holding an alias of a weight would keep ZeRO-3 from freeing what it has gathered.
            known = (self._made, self._from_tokens, self._listed)
            is_inner = self._is_result(leaf) or any(_memory(leaf) in one for one in known)
            return _INNER if is_inner else _Outside(leaf)
        if isinstance(leaf, float):
            return leaf if leaf == leaf else "nan"
        return leaf if isinstance(leaf, _LITERALS) else type(leaf)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # a constant, which counts as read
            return func(*args)
        kwargs = kwargs or {}
        leaves = list(_leaves([args, list(kwargs.values())]))
        if func.namespace in _COLLECTIVES:
            self.refuse("it communicates with other ranks, which may have fewer tiles")
        if any(isinstance(leaf, torch.Generator) for leaf in leaves):
            self.refuse("it draws random numbers from a generator of its own")
        written = self._written(func, args, kwargs)
        if not written <= self._made:
            self.refuse("it changes a buffer, or another tensor that it did not make")
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            leaves += random_state(self._device)
        call = Call(str(func), [self._describe(leaf) for leaf in leaves])
        read = {_memory(leaf) for leaf in leaves if isinstance(leaf, Tensor)}

        result = func(*args, **kwargs)
        for tensor in _tensors(result):
            memory = _memory(tensor)
            written.add(memory)
            if not any(tensor is leaf for leaf in leaves):
                self._results[id(tensor)] = weakref.ref(tensor), memory
            if memory not in read:
                self._made.add(memory)
        if not read.isdisjoint(self._from_tokens):
            self._from_tokens |= written
            self.reads_values |= isinstance(result, int | float)
        if not self._is_paused and func is not torch.ops.aten.detach.default:
            self._log.append((call, read, written))
        return result

    @contextlib.contextmanager
    def as_one_call(self, name: str, inputs: Iterable[Tensor | None]) -> Iterator[list[Tensor]]:
        """For a step that the passes carry out differently. Add its results to the list."""
        tensors, results = _tensors(list(inputs)), []
        self._is_paused = True
        try:
            yield results
        finally:
            self._is_paused = False
        call = Call(name, [self._describe(tensor) for tensor in tensors])
        self._log.append((call, set(map(_memory, tensors)), set(map(_memory, results))))

    def trace(self, result: Tensor) -> list[Call]:
        """The calls on which `result` depends, from the last to the first."""
        needed, calls = set(map(_memory, _tensors(result))), []
        for call, read, written in reversed(self._log):
            if not needed.isdisjoint(written):
                needed |= read
                calls.append(call)
        return calls

    def _survivors(self) -> Iterator[tuple[Memory, bool]]:
        """The memory of each, and whether it requires a gradient."""
        for reference, memory in self._results.values():
            if (tensor := reference()) is not None:
                yield memory, tensor.requires_grad
        for memory in self._made:
            if isinstance(memory, StorageWeakRef) and not memory.expired():
                yield memory, False

    def collect_garbage(self) -> None:
        """A reference cycle would look like a tensor that the block has set aside."""
        for generation in range(3):
            if self.left_a_tensor():
                gc.collect(generation)

    def left_a_tensor(self) -> bool:
        """Ask once the tile and its result have been dropped."""
        return any(self._survivors())

    def left_tokens(self) -> bool:
        return any(memory in self._from_tokens for memory, _ in self._survivors())

    def left_a_graph(self) -> bool:
        return any(requires_grad for _, requires_grad in self._survivors())
