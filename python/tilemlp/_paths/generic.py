"""The generic path: any token-wise function, a tile at a time, with autograd inside each tile."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor, nn

from tilemlp import _sharding
from tilemlp._capi import TileKind
from tilemlp._paths import autograd, state
from tilemlp._paths.tiles import Block, Step
from tilemlp._paths.watch import Unrepeatable
from tilemlp._policy import Policy, Size, read_policy

_DEFAULT_ROWS = 4096

# A guess at what a token holds per unit of the widest weight: a gated MLP with fp32 adapters.
_BYTES_PER_UNIT = 32

_warned: set[str] = set()
_refusals: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()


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


def _unrepeatable_before(module: nn.Module | None) -> str | None:
    """A checkpoint's replay must save what forward saved, even if the effect has since ceased."""
    is_replay = torch._C._current_graph_task_id() != -1
    return _refusals.get(module) if is_replay and module is not None else None


def run(block: Block, x: Tensor, policy: Policy) -> Tensor:
    """Raises Unrepeatable, with nothing changed, for a block that must run untiled."""
    if x.dim() == 1:
        return run(block, x[None], policy)[0]
    block = replace(block, tensors=list({id(one): one for one in block.tensors}.values()))
    if partitioned := _sharding.zero3_among(block.tensors):
        _sharding.hold_zero3(partitioned)
    setting = _sharding.without_zero3_hooks(partitioned, block.module, _refuse_unlisted)
    count = _tile_count(policy, x, block.tensors)
    needs_graph = any(autograd.wanted_grads([x, *block.tensors]))
    if count == 1 and not needs_graph:
        with setting():
            return block.function(x)

    with autograd.outside_selective_checkpoint():
        step = Step(block, x, count, setting)
        saved = [x, *step.trained]
        if problem := _unrepeatable_before(block.module):
            autograd.save(saved)
            raise Unrepeatable(problem)
        try:
            y = autograd.record(step, saved) if needs_graph else step.forward(saved)
        except Unrepeatable as refusal:
            if block.module is not None:
                _refusals[block.module] = str(refusal)
            raise
    if block.module is not None:
        _refusals.pop(block.module, None)
    return y


def _refuse_unlisted() -> NoReturn:
    raise Unrepeatable("it calls a layer whose ZeRO-3 weights are not among its params")


@torch.compiler.disable
def tiled(
    fn: Callable[[Tensor], Tensor],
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
    Their gradients are summed in fp32 and reach autograd once. If `fn` has effects, which tiles
    would repeat, it runs untiled, with one warning.
    """
    policy = read_policy(budget, rows, count)
    if not isinstance(x, Tensor) or x.dim() == 0:
        raise TypeError(f"tilemlp.tiled: x must be a tensor of shape [..., features], not {x!r}")
    owner = getattr(fn, "__self__", fn)
    module = owner if isinstance(owner, nn.Module) else None
    if params is None and module is None:
        raise TypeError("tilemlp.tiled: list the tensors that fn reads in params, or pass ()")
    tensors = [params] if isinstance(params, Tensor) else list(params or ())
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"tilemlp.tiled: params holds a {type(tensor).__name__}, not a tensor")
    # Under FSDP1, `parameters()` yields the flat one, but forward reads its views.
    tensors = [t for t in tensors if module is None or not hasattr(t, "_is_flat_param")]
    tensors += [] if module is None else state.tensors_of(module)

    called = [] if module is None else list(module.named_modules())[0 if fn is module else 1 :]
    problem = autograd.TRANSFORMED if autograd.is_transformed() else obstacle(called, tensors)
    if not problem:
        try:
            return fn(x) if x.is_meta else run(Block(fn, tensors, module), x, policy)
        except Unrepeatable as refusal:
            problem = str(refusal)
    warn_untiled(problem)
    return fn(x)
