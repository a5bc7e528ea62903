"""Follows tensors through PyTorch's operators, and keeps the formula of each.

Every traced tensor is filled with random numbers of its own, its tag, and is known by those values.
So views, copies and casts need no rules: whatever only moves elements carries the tag along, and
whatever reorders or mixes them ends up with no known tag.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tilemlp._tracing.expression import Expression, Untraceable, call
from tilemlp._tracing.operators import RULES, Comparison

PACKED_LAYOUTS = ("stacked", "interleaved")

# Code may treat each type in its own way, as with a clamp for fp16 alone.
TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

_MAX_OPERATIONS = 256
_MAX_TAG = 256  # bf16 holds every whole number up to this
_LEAST_ELEMENTS = 64  # so that no two tags are alike, even as booleans

_MOVES = {"clone", "_to_copy", "copy", "_unsafe_view", "unsafe_split", "cat", "stack"}
_READS_ONLY_A_SHAPE = {
    *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")),
    *(f"new_{kind}" for kind in ("empty", "zeros", "ones", "full")),
}


def halves(packed: Tensor, layout: str) -> tuple[Tensor, ...]:
    return packed.chunk(2, -1) if layout == "stacked" else (packed[..., 0::2], packed[..., 1::2])


def pack(first: Tensor, last: Tensor, layout: str) -> Tensor:
    return torch.stack([first, last], -2 if layout == "stacked" else -1).flatten(-2)


def tokens_for(width: int) -> int:
    """How many rows of that width make a tag."""
    return max(2, -(-_LEAST_ELEMENTS // width))


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Tracer(TorchDispatchMode):
    """Under a packed layout, one tensor may also hold two tags, as gate and up side by side."""

    def __init__(self, tokens: int, layout: str) -> None:
        super().__init__()
        self._tokens, self._layout = tokens, layout
        self._tags: list[tuple[Tensor, Expression | Comparison]] = []
        self._constants: dict[int, Tensor] = {}  # made from no tag and no tensor from outside
        self._random = torch.Generator().manual_seed(0)
        self._is_paused = False

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def tensor(self, formulas: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new tensor that stands for one formula, or for two that are packed."""
        with self._paused():
            size = (self._tokens, torch.Size(shape).numel() // self._tokens // len(formulas))
            limit = 2 if dtype == torch.bool else _MAX_TAG
            tags = [torch.randint(limit, size, generator=self._random).double() for _ in formulas]
            self._tags += zip(tags, formulas, strict=True)
            whole = tags[0] if len(tags) == 1 else pack(tags[0], tags[1], self._layout)
            return whole.reshape(tuple(shape)).to(dtype, copy=True)

    def _lookup(self, rows: Tensor) -> Expression | Comparison | None:
        return next((formula for tag, formula in self._tags if tag.equal(rows)), None)

    def _formulas(self, tensor: Tensor) -> list[Any]:
        """One, or two if it is packed, or none if it holds no tag."""
        if not tensor.numel() or tensor.numel() % self._tokens or not tensor.is_cpu:
            return []
        rows = tensor.reshape(self._tokens, -1).double()
        if whole := self._lookup(rows):
            return [whole]
        if self._layout not in PACKED_LAYOUTS:
            return []
        parts = [self._lookup(half) for half in halves(rows, self._layout)]
        return parts if all(parts) else []

    def formula(self, tensor: object) -> Expression:
        """What a tensor stands for."""
        with self._paused():
            found = self._formulas(tensor) if isinstance(tensor, Tensor) else []
        if len(found) != 1 or not isinstance(found[0], Expression):
            raise Untraceable("a unit's value does not come from that unit's inputs alone")
        return found[0]

    def _is_constant(self, tensor: Tensor) -> bool:
        return _memory(tensor) in self._constants

    def _operand(self, value: Any) -> list[Any]:
        if not isinstance(value, Tensor):
            return [value]
        if self._is_constant(value):
            if value.min() != value.max():
                raise Untraceable("it treats some units differently from others")
            return [float(value.max())]
        if found := self._formulas(value):
            return found
        raise Untraceable("it computes with a tensor that is not one of its inputs")

    def _apply(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The formulas of an operator's result."""
        if len(self._tags) > _MAX_OPERATIONS:
            raise Untraceable(f"it has more than {_MAX_OPERATIONS} operations")
        if name == "glu" and len(both := self._formulas(args[0])) == 2:  # it joins the halves
            return [both[0] * call("sigmoid", both[1])]
        if name not in RULES:
            raise Untraceable(f"it calls {name}, which a formula cannot state")
        operands = [self._operand(arg) for arg in args]
        options = {key: value for key, value in kwargs.items() if key != "out"}
        try:
            results = [
                RULES[name](*(operand[half % len(operand)] for operand in operands), **options)
                for half in range(max(map(len, operands)))
            ]
        except TypeError:
            raise Untraceable(f"it calls {name} in a way that a formula cannot state") from None
        if not all(isinstance(result, Expression | Comparison) for result in results):
            raise Untraceable(f"the result of its {name} depends on no input")
        return results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        inputs = [one for one in pytree.tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        is_constant = name in ("lift_fresh", *_READS_ONLY_A_SHAPE) or all(
            map(self._is_constant, inputs)
        )
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Untraceable("it draws random numbers")
        is_move = func.is_view or name in _MOVES
        formulas = [] if is_constant or is_move else self._apply(name, args, kwargs)
        if formulas:  # only the result's shape and type matter, and a bound may not fit that type
            args = [1.0 if isinstance(arg, float) else arg for arg in args]

        result = func(*args, **kwargs)
        outputs = [one for one in pytree.tree_leaves(result) if isinstance(one, Tensor)]
        for output in outputs:
            if is_constant:
                self._constants[_memory(output)] = output
            else:
                self._constants.pop(_memory(output), None)
        if formulas:
            output = outputs[0]
            output.copy_(self.tensor(formulas, output.shape, output.dtype))
        return result
