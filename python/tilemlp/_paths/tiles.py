"""One call on the generic path: its tiles in forward, and the same tiles again in backward."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from tilemlp._paths import autograd, last_product
from tilemlp._paths.effects import CHANGES_STATE, REMEDY, Effects
from tilemlp._paths.replay import Circumstances
from tilemlp._paths.sources import require_listed
from tilemlp._paths.watch import Call, Unrepeatable, Watch


@dataclass(frozen=True)
class Block:
    """A token-wise function, and what is known of it."""

    function: Callable[[Tensor], Tensor]
    tensors: Sequence[Tensor]  # all that it is said to read, besides its input
    module: nn.Module | None = None
    last_layer: nn.Module | None = None  # a linear one, after which all is linear


def _never_saved(_: None) -> NoReturn:
    raise Unrepeatable("it takes a gradient inside its forward")


def _factors(trace: list[Call]) -> list[object]:
    """What must not differ between tiles. Whole numbers may, being sizes."""
    return [one for call in trace for one in call.arguments if isinstance(one, float)]


class Step:
    """What is saved is x and the trained tensors, but the block finds the latter by itself.

    Forward runs each tile exactly as backward will, but drops what autograd would save. It watches
    the first tiles, and raises Unrepeatable, with all that they did undone, if they have effects.
    """

    def __init__(
        self,
        block: Block,
        x: Tensor,
        count: int,
        setting: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """Each tile runs inside `setting()`."""
        self.block, self.count, self.setting = block, count, setting
        self.trained = [tensor for tensor in block.tensors if tensor.requires_grad]
        self.has_grad_mode, self.wants_dx = torch.is_grad_enabled(), x.requires_grad
        self.circumstances = Circumstances(x, block.module)
        self.trace: list[Call] = []  # of the first tile

    def _tiles(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Views, if it is contiguous. They have its rank, for blocks that expect a batch axis."""
        *leading, width = tensor.shape
        shape = (*[1] * (len(leading) - 1), tensor.shape[:-1].numel(), width)
        return tensor.reshape(shape).tensor_split(self.count, dim=-2)

    def _run(
        self, tile: Tensor, watched: bool, in_forward: bool
    ) -> tuple[Tensor, Tensor, Watch | None]:
        """The result, the leaf from which it was computed, and what was seen."""
        leaf = tile.detach().contiguous().requires_grad_(self.has_grad_mode and self.wants_dx)
        layer = self.block.last_layer if self.has_grad_mode else None
        with torch.set_grad_enabled(self.has_grad_mode), self.circumstances.autocast():
            # Hooks may not expect a leaf, and its strides could choose other operators.
            source = leaf.view(-1).view(leaf.shape)
            watch = Watch(source, self.block.tensors) if watched else None
            with self.setting(), last_product.replaced(layer, watch, needs_value=in_forward):
                result = self._call(source, watch)
        if not isinstance(result, Tensor) or result.shape[:-1] != tile.shape[:-1]:
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                "tilemlp: a tiled block must return one tensor with a row for each token, but "
                f"for shape {tuple(tile.shape)} it returned {got}"
            )
        return result, leaf, watch

    def _call(self, source: Tensor, watch: Watch | None) -> object:
        if watch is None:
            return self.block.function(source)
        with watch:
            result = self.block.function(source)
        if watch.problem:
            raise Unrepeatable(watch.problem)
        return result

    def _value(self, tile: Tensor, watched: bool) -> tuple[Tensor, Watch | None, list[Call]]:
        """A watched tile's is a copy, so that only the block can still hold what the tile made."""
        with saved_tensors_hooks(lambda _: None, _never_saved):
            result, _, watch = self._run(tile, watched, in_forward=True)
        if watch is None:
            return result.detach(), None, []
        if result.requires_grad and self.has_grad_mode and not (self.trained or self.wants_dx):
            require_listed(result, [])
        return result.detach().clone(), watch, watch.trace(result)

    def forward(self, saved: list[Tensor]) -> Tensor:
        x = saved[0].detach()
        effects = Effects(self.block.function, self.circumstances)
        try:
            first, *others = self._tiles(x)
            result, reads_values = self._first_value(first, effects)
            if not others:
                return result.view(*x.shape[:-1], result.shape[-1]).detach()
            y = result.new_empty(*x.shape[:-1], result.shape[-1])
            for index, y_tile in enumerate(self._tiles(y)):
                if index:
                    result = self._later_value(
                        others[index - 1], index == 1 or reads_values, effects
                    )
                y_tile.copy_(result)
                del result
            if effects.changed_state():
                raise Unrepeatable(CHANGES_STATE)
        except Unrepeatable:
            effects.undo()
            raise
        return y

    def _first_value(self, tile: Tensor, effects: Effects) -> tuple[Tensor, bool]:
        """A block may set itself up in its first call, as quantised layers do."""
        result, watch, self.trace = self._value(tile, watched=True)
        assert watch is not None
        if effects.were_setting_up(watch):
            self.circumstances.rewind_random_state()
            self.circumstances = Circumstances(tile, self.block.module)
            effects.start_from(self.circumstances)
            again, watch, self.trace = self._value(tile, watched=True)
            assert watch is not None
            if effects.were_setting_up(watch) or not again.equal(result):
                raise Unrepeatable(CHANGES_STATE)
        return result.contiguous(), watch.reads_values

    def _later_value(self, tile: Tensor, watched: bool, effects: Effects) -> Tensor:
        result, watch, trace = self._value(tile, watched)
        if watch and effects.were_setting_up(watch):
            raise Unrepeatable(CHANGES_STATE)
        if watch and _factors(trace) != _factors(self.trace):
            raise Unrepeatable("it computes with other numbers for each tile")
        return result

    def _require_same(self, trace: list[Call]) -> None:
        for was, now in itertools.zip_longest(reversed(self.trace), reversed(trace)):
            if was != now:
                raise RuntimeError(
                    "tilemlp: backward cannot repeat a block's forward, because something that the "
                    f"block reads has changed since: forward ran {was or 'nothing more'}, and "
                    f"backward {now or 'nothing more'}. Change it only after backward. {REMEDY}"
                )

    def _tile_grads(self, tile: Tensor, dy: Tensor, first: bool) -> autograd.Grads:
        """Of the tile, and of each trained tensor."""
        result, leaf, watch = self._run(tile, watched=first, in_forward=False)
        if watch:
            self._require_same(watch.trace(result))
        if not result.requires_grad:
            return [None] * (1 + len(self.trained))
        sources = [leaf, *self.trained] if self.wants_dx else self.trained
        if first:
            with torch.enable_grad():
                require_listed(result, sources)
        grads = torch.autograd.grad(result, sources, dy, allow_unused=True)
        return grads if self.wants_dx else (None, *grads)

    def backward(self, dy: Tensor, saved: list[Tensor], wanted: Sequence[bool]) -> autograd.Grads:
        x = saved[0]
        dx = x.new_empty(x.shape) if self.wants_dx else None
        dx_tiles = None if dx is None else self._tiles(dx)
        sums: dict[int, Tensor] = {}
        try:
            with self.circumstances.again(self.trained):
                for index, tiles in enumerate(zip(self._tiles(x), self._tiles(dy), strict=True)):
                    tile_grad, *grads = self._tile_grads(*tiles, first=index == 0)
                    if dx_tiles is not None:
                        dx_tiles[index][...] = 0 if tile_grad is None else tile_grad
                    self._add(sums, grads)
                    del tile_grad, grads  # before the next tile needs their memory
                if self.circumstances.module_state.has_changed():
                    raise Unrepeatable(CHANGES_STATE)
        except Unrepeatable as problem:
            message = f"tilemlp: backward cannot repeat a block's forward, because {problem}."
            raise RuntimeError(f"{message} {REMEDY}") from None
        return [dx] + [
            sums.pop(index).to(param.dtype) if index in sums else None
            for index, param in enumerate(self.trained)
        ]

    def _add(self, sums: dict[int, Tensor], grads: autograd.Grads) -> None:
        for index, grad in enumerate(grads):
            if grad is None:
                continue
            if index in sums:
                sums[index] += grad
            elif self.count == 1:
                sums[index] = grad
            else:  # a copy, since autograd may hand out one tensor twice, or dy itself
                sums[index] = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
