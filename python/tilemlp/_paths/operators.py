"""The generated path as PyTorch operators, for torch.compile and for FlopCounterMode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilemlp import _capi as capi
from tilemlp._paths import flops
from tilemlp._paths.kernels import FP8_GRAIN, Form, kernels_for, weight_count
from tilemlp._policy import Policy

_ROW_PADDING = 64  # more elements than a plan adds to a kept row of G or U


def _policy(options: Sequence[int], kept_bytes: int) -> Policy:
    """An operator's list holds only integers."""
    kind, value, fp8, _ = options
    return Policy(kind, value, kept_bytes or capi.KEEP_NONE, bool(fp8))


def _form(options: Sequence[int], *named: Any) -> Form:
    return Form(*named, *map(bool, options[2:]))


@torch.library.custom_op("tilemlp::forward", mutates_args=())
def _forward(
    inputs: list[Tensor],
    calls: Tensor | None,
    kept_bytes: int,
    wanted: list[bool],
    options: list[int],
    activation: str,
    layout: str,
    weight_order: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    if calls is not None:
        calls.data.add_(1)  # undeclared, which is harmless: no graph reads it
    policy = _policy(options, kept_bytes)
    kernels = kernels_for(_form(options, activation, layout, weight_order, dtype), inputs)
    plan, kept = kernels.plan_for(policy, inputs, wanted), kernels.allocate(kept_bytes)
    return kernels.forward(plan, inputs, kept if plan.info.saved_bytes else None), kept


@torch.library.custom_op("tilemlp::backward", mutates_args=())
def _backward(
    inputs: list[Tensor],
    dy: Tensor,
    kept: Tensor | None,
    wanted: list[bool],
    options: list[int],
    activation: str,
    layout: str,
    weight_order: str,
    dtype: torch.dtype,
) -> list[Tensor]:
    policy = _policy(options, 0 if kept is None else kept.numel())
    kernels = kernels_for(_form(options, activation, layout, weight_order, dtype), inputs)
    if not kernels.plan_for(policy, inputs, wanted).info.saved_bytes:
        kept = None
    return [grad for grad in kernels.backward(policy, dy, inputs, wanted, kept) if grad is not None]


@_forward.register_fake
def _forward_shapes(inputs: list[Tensor], _: Any, kept_bytes: int, *rest: Any) -> Any:
    x = inputs[0]
    return x.new_empty(x.shape, dtype=rest[-1]), x.new_empty(kept_bytes, dtype=torch.uint8)


@_backward.register_fake
def _backward_shapes(inputs: list[Tensor], dy: Any, kept: Any, wanted: list[bool], *_: Any) -> Any:
    return [one.new_empty(one.shape) for one, needed in zip(inputs, wanted, strict=True) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, _, kept_bytes, *ctx.rest = inputs
    keeps = not isinstance(kept_bytes, int) or kept_bytes > 0
    ctx.save_for_backward(output[1] if keeps else None, *tensors)


def _differentiate(ctx: Any, dy: Tensor, _: object) -> tuple[Any, ...]:
    kept, *inputs = ctx.saved_tensors
    grads = iter(_backward(inputs, dy, kept, *ctx.rest))
    return [next(grads) if needed else None for needed in ctx.rest[0]], *[None] * 8


_forward.register_autograd(_differentiate, setup_context=_save)


@register_flop_formula(torch.ops.tilemlp.forward, get_raw=True)
def _forward_flops(inputs: list[Tensor], *rest: Any, **_: Any) -> int:
    return flops.of_forward(inputs, weight_count(rest[-3]))


@register_flop_formula(torch.ops.tilemlp.backward, get_raw=True)
def _backward_flops(
    inputs: list[Tensor], dy: Tensor, kept: Tensor | None, wanted: list[bool], *rest: Any, **_: Any
) -> int:
    *_options, layout, _order, dtype = rest
    row_bytes = _projected(inputs, layout) * dtype.itemsize
    kept_rows = 0 if kept is None else min(flops.rows(inputs), kept.numel() // row_bytes)
    return flops.of_backward(inputs, weight_count(layout), wanted, kept_rows)


def _projected(inputs: Sequence[Tensor], layout: str) -> int:
    """The elements of G and U for one row."""
    return (weight_count(layout) - 1) * flops.size(inputs[1]) // inputs[0].shape[-1]


@torch.compiler.assume_constant_result
def _is_in_a_traced_checkpoint() -> bool:
    """There the compiler would run a whole forward in backward, only to fill what is kept."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


def run(inputs: list[Tensor], form: Form, policy: Policy, calls: Tensor | None) -> Tensor:
    """The compiler needs the size of what is kept before there is a plan, so it gets a bound."""
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in inputs]
    kept_bytes = 0
    if policy.keep > 0 and any(wanted) and not _is_in_a_traced_checkpoint():
        row_bytes = (_projected(inputs, form.layout) + 2 * _ROW_PADDING) * form.dtype.itemsize
        kept_bytes = (flops.rows(inputs) + FP8_GRAIN) * row_bytes
        if policy.keep != capi.KEEP_ALL:
            kept_bytes = torch.sym_min(kept_bytes, policy.keep)
    options = [policy.kind, policy.value, int(form.fp8), int(form.routed)]
    return _forward(inputs, calls, kept_bytes, wanted, options, *form[:4])[0]
