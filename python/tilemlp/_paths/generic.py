"""The generic path: any token-wise function, a tile at a time, with autograd inside each tile."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from tilemlp import _sharding
from tilemlp._capi import TileKind
from tilemlp._paths import autograd
from tilemlp._paths.replay import Circumstances, Slot, module_slots
from tilemlp._policy import Policy, Size, read_policy

Block = Callable[[Tensor], Tensor]
Edge = tuple[Any, int]  # a node of autograd's graph, and the number of one of its results

_DEFAULT_ROWS = 4096

# A guess at what a token holds per unit of the widest weight: a gated MLP with fp32 adapters.
_BYTES_PER_UNIT = 32

_warned: set[str] = set()


def warn_untiled(reason: str) -> None:
    """Once per reason, rather than for each layer and step."""
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"tilemlp: a block runs untiled, because {reason}", stacklevel=3)


def obstacle(modules: Iterable[tuple[str, nn.Module]], params: Iterable[Tensor]) -> str | None:
    """Why a block that calls `modules` cannot be tiled. Every rank finds the same."""
    if _sharding.first_sharded(modules) is not None or any(map(_sharding.is_distributed, params)):
        return (
            "its layers are sharded one by one, so each tile would gather and reduce them; "
            "shard the MLP, or the block around it, as a whole"
        )
    return None


def _tile_count(policy: Policy, x: Tensor, params: Sequence[Tensor]) -> int:
    tokens = x.shape[:-1].numel()
    if policy.kind == TileKind.COUNT:
        return max(1, min(policy.value, tokens))
    rows = policy.value if policy.kind == TileKind.ROWS else _DEFAULT_ROWS
    if policy.kind == TileKind.BUDGET:
        # A quantised weight may be packed into one long column, which is no width.
        sides = [side for one in params if min(one.shape, default=0) > 1 for side in one.shape]
        row_bytes = _BYTES_PER_UNIT * max([*sides, x.shape[-1]])
        if policy.value < row_bytes:
            raise ValueError(
                f"tilemlp: the budget of {policy.value} bytes is too small for one token, "
                f"which needs about {row_bytes}"
            )
        rows = policy.value // row_bytes
    return max(1, -(-tokens // rows))


def _edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _upstream(edges: Iterable[Edge], stops: set[Edge]) -> Iterator[Edge]:
    """Those edges and all that lead to them, but nothing behind one of `stops`."""
    pending, seen = list(edges), set()
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge not in seen:
            seen.add(edge)
            yield edge
            pending += [] if edge in stops else edge[0].next_functions


def _require_listed(y: Tensor, sources: Sequence[Tensor]) -> None:
    """Else a gradient would silently be missing, or reach its tensor along two ways."""
    listed, behind = set(map(_edge, sources)), []
    for edge in _upstream([_edge(y)], listed):
        node = edge[0]
        if edge in listed:
            behind += node.next_functions
        elif hasattr(node, "variable"):
            raise RuntimeError(
                f"tilemlp: the block uses a tensor of shape {tuple(node.variable.shape)} that "
                "requires a gradient but is not among its parameters; list it in params, or "
                "register it on the module. Under FSDP1, pass a method of the module as the block"
            )
    if not listed.isdisjoint(_upstream(behind, listed)):
        raise RuntimeError(
            "tilemlp: one of the block's parameters was computed from another, whose gradient "
            "would count it twice; compute it inside the block instead"
        )


@dataclass
class _Step:
    """What is saved is x and `params`, but the block finds the latter by itself."""

    block: Block
    params: list[Tensor]
    count: int
    circumstances: Circumstances

    def _tiles(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Views, if it is contiguous. They have its rank, for blocks that expect a batch axis."""
        *leading, width = tensor.shape
        shape = (*[1] * (len(leading) - 1), tensor.shape[:-1].numel(), width)
        return tensor.reshape(shape).tensor_split(self.count, dim=-2)

    def _run(self, tile: Tensor) -> Tensor:
        with self.circumstances.autocast():
            result = self.block(tile)
        if not isinstance(result, Tensor) or result.shape[:-1] != tile.shape[:-1]:
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                "tilemlp: a tiled block must return one tensor with a row for each token, but "
                f"for shape {tuple(tile.shape)} it returned {got}"
            )
        return result

    def forward(self, saved: list[Tensor]) -> Tensor:
        x = saved[0]
        for index, tile in enumerate(self._tiles(x.detach())):
            result = self._run(tile)
            if torch.is_grad_enabled() and result.requires_grad:  # though nothing listed does
                _require_listed(result, [])
            if index == 0:
                y = result.new_empty(*x.shape[:-1], result.shape[-1])
                y_tiles = self._tiles(y)
            y_tiles[index].copy_(result)
        return y

    def _tile_grads(self, tile: Tensor, dy: Tensor, wants_dx: bool, first: bool) -> autograd.Grads:
        """Of the tile, and of each parameter."""
        tile = tile.detach().requires_grad_(wants_dx)
        sources = [tile, *self.params] if wants_dx else self.params
        with torch.enable_grad():
            result = self._run(tile.view_as(tile))  # hooks may not expect a leaf
            if first and result.requires_grad:
                _require_listed(result, sources)
        if not result.requires_grad:
            return [None] * (1 + len(self.params))
        grads = torch.autograd.grad(result, sources, dy, allow_unused=True)
        return grads if wants_dx else (None, *grads)

    def backward(self, dy: Tensor, saved: list[Tensor], wanted: Sequence[bool]) -> autograd.Grads:
        x = saved[0]
        dx = x.new_empty(x.shape) if wanted[0] else None
        dx_tiles = None if dx is None else self._tiles(dx)
        sums: dict[int, Tensor] = {}
        with self.circumstances.again(self.params):
            for index, tiles in enumerate(zip(self._tiles(x), self._tiles(dy), strict=True)):
                tile_grad, *grads = self._tile_grads(*tiles, wanted[0], first=index == 0)
                if dx_tiles is not None:
                    dx_tiles[index][...] = 0 if tile_grad is None else tile_grad
                self._add(sums, grads)
                del tile_grad, grads  # before the next tile needs their memory
        return [dx] + [
            sums.pop(index).to(param.dtype) if index in sums else None
            for index, param in enumerate(self.params)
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


def tensors_in(slots: Iterable[Slot]) -> list[Tensor]:
    return [value for _, _, value in slots if isinstance(value, Tensor)]


def run(
    block: Block, x: Tensor, params: Sequence[Tensor], slots: Sequence[Slot], policy: Policy
) -> Tensor:
    """`slots` are put back while backward runs the block again."""
    if x.dim() == 1:
        return run(block, x[None], params, slots, policy)[0]
    params = list({id(param): param for param in params}.values())
    partitioned = _sharding.zero3_among(params)
    if partitioned:
        _sharding.hold_zero3(partitioned)
    count = _sharding.agreed_count(_tile_count(policy, x, params), partitioned, x.device)
    trained = [param for param in params if param.requires_grad]
    needs_graph = any(autograd.wanted_grads([x, *trained]))
    if count == 1 and not needs_graph:
        return block(x)
    step = _Step(block, trained, count, Circumstances(x.device, slots))
    return autograd.record(step, [x, *trained]) if needs_graph else step.forward([x])


@torch.compiler.disable
def tiled(
    fn: Block,
    x: Tensor,
    params: Iterable[Tensor] | None = None,
    *,
    budget: Size | None = None,
    rows: int | None = None,
    count: int | None = None,
) -> Tensor:
    """`fn(x)`, a tile of tokens at a time, saving only `x` and running `fn` again in backward.

    `fn` must treat each token (each row of the last axis) on its own. `params` are the tensors
    that it reads besides; they are found without help if `fn` is a module or a method of one.
    Their gradients are summed in fp32 and reach autograd once.
    """
    policy = read_policy(budget, rows, count)
    if not isinstance(x, Tensor) or x.dim() == 0:
        raise TypeError(f"tilemlp.tiled: x must be a tensor of shape [..., features], not {x!r}")
    owner = getattr(fn, "__self__", fn)
    module = owner if isinstance(owner, nn.Module) else None
    slots = [] if module is None else module_slots(module)
    if params is None and module is None:
        raise TypeError("tilemlp.tiled: list the tensors that fn reads in params, or pass ()")
    tensors = [params] if isinstance(params, Tensor) else list(params or ())
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"tilemlp.tiled: params holds a {type(tensor).__name__}, not a tensor")
    # Under FSDP1, `parameters()` yields the flat one, which the slots replace by its views.
    tensors = [t for t in tensors if module is None or not hasattr(t, "_is_flat_param")]
    tensors += tensors_in(slots)

    called = [] if module is None else list(module.named_modules())[0 if fn is module else 1 :]
    problem = autograd.TRANSFORMED if autograd.is_transformed() else obstacle(called, tensors)
    if problem:
        warn_untiled(problem)
        return fn(x)
    return fn(x) if x.is_meta else run(fn, x, tensors, slots, policy)
