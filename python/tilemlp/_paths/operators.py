"""The generated path as PyTorch operators, for torch.compile and for FlopCounterMode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilemlp import _capi as capi
from tilemlp._paths import flops
from tilemlp._paths.constants import Constants
from tilemlp._paths.kernels import FP8_GRAIN, kernels_for
from tilemlp._paths.layer import Form, layer_of, sizes_of
from tilemlp._policy import Policy

_ROW_PADDING = 64  # more elements than a plan adds to a kept row of G, of U, or of an adapter's


def _policy(options: Sequence[int], kept_bytes: int) -> Policy:
    """An operator's list holds only integers."""
    kind, value, fp8 = options[:3]
    return Policy(kind, value, kept_bytes or capi.KEEP_NONE, bool(fp8))


def _form(options: Sequence[int], *named: Any) -> Form:
    activation, layout, order, dtype = named
    fp8, routed, fp32_factors = map(bool, options[2:5])
    units, *ranks = options[5:]
    return Form(activation, layout, order, dtype, fp8, routed, tuple(ranks), fp32_factors, units)


def _constants(seed: Tensor | None, nf4_scales: list[Tensor], numbers: list[float]) -> Constants:
    half = len(numbers) // 2
    return Constants(numbers[:half], numbers[half:], seed, nf4_scales)


@torch.library.custom_op("tilemlp::forward", mutates_args=())
def _forward(
    inputs: list[Tensor],
    calls: Tensor | None,
    kept_bytes: int,
    seed: Tensor | None,
    nf4_scales: list[Tensor],
    wanted: list[bool],
    numbers: list[float],
    options: list[int],
    activation: str,
    layout: str,
    weight_order: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    if calls is not None:
        calls.data.add_(1)  # undeclared, which is harmless: no graph reads it
    policy, constants = _policy(options, kept_bytes), _constants(seed, nf4_scales, numbers)
    kernels = kernels_for(_form(options, activation, layout, weight_order, dtype), inputs)
    plan, kept = kernels.plan_for(policy, inputs, wanted), kernels.allocate(kept_bytes)
    return kernels.forward(plan, inputs, kept if plan.info.saved_bytes else None, constants), kept


@torch.library.custom_op("tilemlp::backward", mutates_args=())
def _backward(
    inputs: list[Tensor],
    dy: Tensor,
    kept: Tensor | None,
    seed: Tensor | None,
    nf4_scales: list[Tensor],
    wanted: list[bool],
    numbers: list[float],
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
    grads = kernels.backward(
        policy, dy, inputs, wanted, kept, _constants(seed, nf4_scales, numbers)
    )
    return [grad for grad in grads if grad is not None]


@_forward.register_fake
def _forward_shapes(inputs: list[Tensor], _: Any, kept_bytes: int, *rest: Any) -> Any:
    x = inputs[0]
    return x.new_empty(x.shape, dtype=rest[-1]), x.new_empty(kept_bytes, dtype=torch.uint8)


@_backward.register_fake
def _backward_shapes(inputs: list[Tensor], *rest: Any) -> Any:
    wanted = rest[4]
    return [one.new_empty(one.shape) for one, needed in zip(inputs, wanted, strict=True) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, _, kept_bytes, seed, nf4_scales, ctx.wanted, *ctx.rest = inputs
    keeps = not isinstance(kept_bytes, int) or kept_bytes > 0
    ctx.save_for_backward(output[1] if keeps else None, seed, *tensors, *nf4_scales)


def _differentiate(ctx: Any, dy: Tensor, _: object) -> tuple[Any, ...]:
    kept, seed, *tensors = ctx.saved_tensors
    inputs, nf4_scales = tensors[: len(ctx.wanted)], tensors[len(ctx.wanted) :]
    grads = iter(_backward(inputs, dy, kept, seed, nf4_scales, ctx.wanted, *ctx.rest))
    found = [next(grads) if needed else None for needed in ctx.wanted]
    of_numbers: Any = None if ctx.rest[0] else []  # an empty list is taken for one of tensors
    return found, None, None, None, [None] * len(nf4_scales), None, of_numbers, *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)


@register_flop_formula(torch.ops.tilemlp.forward, get_raw=True)
def _forward_flops(inputs: list[Tensor], *rest: Any, **_: Any) -> int:
    layer = layer_of(_form(*rest[-5:]), inputs[0], inputs[1:])
    return flops.of_forward(layer, inputs)


@register_flop_formula(torch.ops.tilemlp.backward, get_raw=True)
def _backward_flops(
    inputs: list[Tensor], dy: Tensor, kept: Tensor | None, *rest: Any, **_: Any
) -> int:
    form, wanted = _form(*rest[-5:]), rest[2]
    row_bytes = _projected(inputs, form) * form.dtype.itemsize
    kept_rows = 0 if kept is None else min(flops.rows(form, inputs), kept.numel() // row_bytes)
    return flops.of_backward(layer_of(form, inputs[0], inputs[1:]), inputs, wanted, kept_rows)


def _projected(inputs: Sequence[Tensor], form: Form) -> int:
    """The elements of G and U for one row."""
    return sizes_of(form, inputs[0], inputs[1:])[1] * (1 if form.layout == "ungated" else 2)


@torch.compiler.assume_constant_result
def is_in_a_traced_checkpoint() -> bool:
    """There the compiler would run a whole forward in backward, only to fill what is kept."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


def run(
    inputs: list[Tensor], form: Form, policy: Policy, calls: Tensor | None, constants: Constants
) -> Tensor:
    """The compiler needs the size of what is kept before there is a plan, so it gets a bound."""
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in inputs]
    kept_bytes = 0
    if policy.keep > 0 and any(wanted) and not is_in_a_traced_checkpoint():
        row = _projected(inputs, form) + sum(form.ranks) + (2 + len(form.ranks)) * _ROW_PADDING
        kept_bytes = (flops.rows(form, inputs) + FP8_GRAIN) * row * form.dtype.itemsize
        if policy.keep != capi.KEEP_ALL:
            kept_bytes = torch.sym_min(kept_bytes, policy.keep)
    options = [policy.kind, policy.value, int(form.fp8), int(form.routed)]
    options += [int(form.fp32_factors), form.nf4_units, *form.ranks]
    numbers = [*constants.scales, *constants.dropouts]
    tensors = constants.seed, list(constants.nf4_scales)
    return _forward(inputs, calls, kept_bytes, *tensors, wanted, numbers, options, *form[:4])[0]
