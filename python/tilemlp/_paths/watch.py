"""Watches the operators that one tile of a block runs.

Whatever state a block reads, from its module, a closure or a global, reaches the result only
through those operators and their arguments. So two runs with equal traces compute the same thing.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

Memory = int  # the address of a storage, or the id of a tensor that has none

_COLLECTIVES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd")
_LITERALS = (int, str, complex, type(None), torch.dtype, torch.device, torch.memory_format)
_CONSTANT, _DETACH = torch.ops.aten.lift_fresh.default, torch.ops.aten.detach.default
_COMMON_LEAVES = {Tensor, torch.nn.Parameter, int, float, bool}
_INNER = "a tensor that the block made, or a view"


class Unrepeatable(Exception):
    """The block cannot be run in tiles, and then again. The text completes "because ..."."""


class _Operator(NamedTuple):
    """What need be asked of an operator only once."""

    name: str
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it changes
    changes_only_shape: bool  # as `t_` does
    communicates: bool
    is_random: bool


@functools.cache
def _operator(func: Any) -> _Operator:
    arguments = enumerate(func._schema.arguments if hasattr(func, "_schema") else ())
    written = [
        (at, one.name) for at, one in arguments if one.alias_info and one.alias_info.is_write
    ]
    tags = getattr(func, "tags", ())
    return _Operator(
        str(func),
        tuple(written),
        torch.Tag.inplace_view in tags,
        func.namespace in _COLLECTIVES,
        torch.Tag.nondeterministic_seeded in tags,
    )


def _leaves(values: Iterable[Any]) -> list[Any]:
    """Without nesting. A tensor that only wraps others gives those."""
    leaves = []
    for value in values:
        if type(value) in _COMMON_LEAVES:
            leaves.append(value)
        elif isinstance(value, list | tuple):
            leaves += _leaves(value)
        elif isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
            leaves += _leaves(getattr(value, name) for name in value.__tensor_flatten__()[0])
        else:
            leaves.append(value)
    return leaves


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    return [leaf for leaf in _leaves(values) if isinstance(leaf, Tensor)]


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
        self._storages: dict[Memory, StorageWeakRef] = {}  # which keep an address from being reused
        tensors = _tensors(listed)
        self._listed, self._listed_ids = set(map(self._memory, tensors)), set(map(id, tensors))
        self._made: set[Memory] = set()
        self._from_tokens = {self._memory(tile)}
        self._results = {id(tile): (weakref.ref(tile), self._memory(tile))}
        self._log: list[tuple[Call, set[Memory], set[Memory]]] = []  # with its reads and writes
        self._is_paused = False

    def _memory(self, tensor: Tensor) -> Memory:
        if not torch._C._has_storage(tensor):
            return id(tensor)
        storage = tensor.untyped_storage()
        if (address := storage._cdata) not in self._storages:
            self._storages[address] = StorageWeakRef(storage)
        return address

    def refuse(self, problem: str) -> NoReturn:
        self.problem = problem
        raise Unrepeatable(problem)

    def _written(self, operator: _Operator, args: Any, kwargs: dict[str, Any]) -> set[Memory]:
        given = (args[at] if at < len(args) else kwargs.get(name) for at, name in operator.written)
        tensors = _tensors(given)
        if operator.changes_only_shape and all(map(self._is_result, tensors)):
            return set()
        return set(map(self._memory, tensors))

    def _is_result(self, tensor: Tensor) -> bool:
        entry = self._results.get(id(tensor))
        return entry is not None and entry[0]() is tensor

    def _read(self, name: str, leaves: list[Any]) -> tuple[Call, set[Memory]]:
        arguments: list[object] = []
        read = set()
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                read.add(memory := self._memory(leaf))
                arguments.append(_INNER if self._is_inner(leaf, memory) else _Outside(leaf))
            elif isinstance(leaf, float):
                arguments.append(leaf if leaf == leaf else "nan")
            elif isinstance(leaf, torch.Generator):
                self.refuse("it draws random numbers from a generator of its own")
            else:
                arguments.append(leaf if isinstance(leaf, _LITERALS) else type(leaf))
        return Call(name, arguments), read

    def _is_inner(self, tensor: Tensor, memory: Memory) -> bool:
        """Holding an alias of a weight would keep ZeRO-3 from freeing what it has gathered."""
        if memory in self._listed:
            return id(tensor) not in self._listed_ids
        return memory in self._made or memory in self._from_tokens or self._is_result(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _CONSTANT:  # which then counts as a tensor from outside
            return func(*args)
        kwargs, operator = kwargs or {}, _operator(func)
        if operator.communicates:
            self.refuse("it communicates with other ranks, which may have fewer tiles")
        written = self._written(operator, args, kwargs) if operator.written else set()
        if not written <= self._made:
            self.refuse("it changes a buffer, or another tensor that it did not make")
        leaves = _leaves([*args, *kwargs.values()])
        if operator.is_random:
            leaves += random_state(self._device)
        call, read = self._read(operator.name, leaves)

        result = func(*args, **kwargs)
        for tensor in _tensors([result]):
            written.add(memory := self._memory(tensor))
            if id(tensor) not in map(id, leaves):
                self._results[id(tensor)] = weakref.ref(tensor), memory
            if memory not in read:
                self._made.add(memory)
        if not read.isdisjoint(self._from_tokens):
            self._from_tokens |= written
            self.reads_values |= isinstance(result, int | float)
        if not self._is_paused and func is not _DETACH:
            self._log.append((call, read, written))
        return result

    @contextlib.contextmanager
    def as_one_call(self, name: str, inputs: Iterable[Tensor | None]) -> Iterator[list[Tensor]]:
        """For a step that the passes carry out differently. Add its results to the list."""
        tensors = _tensors(inputs)
        results: list[Tensor] = []
        self._is_paused = True
        try:
            yield results
        finally:
            self._is_paused = False
        self._log.append((*self._read(name, tensors), set(map(self._memory, results))))

    def trace(self, result: Tensor) -> list[Call]:
        """The calls on which `result` depends, from the last to the first."""
        needed, calls = set(map(self._memory, _tensors([result]))), []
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
            if memory in self._storages and not self._storages[memory].expired():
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
