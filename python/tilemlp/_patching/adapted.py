"""The generated path for an MLP whose layers have LoRA adapters, or NF4 weights, or both."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilemlp._patching import children, lora, nf4
from tilemlp._patching.formula import Formula
from tilemlp._paths import autograd, constants, generated
from tilemlp._paths.layer import DTYPES, Form, check_width
from tilemlp._policy import Policy

_NO_SCALES = "its 4-bit weights have no scales on the input's device; move the model there"
_WIDER_ADAPTERS = "x is fp32 and its 4-bit layers compute in 16 bits, without autocast"
_WOULD_UNDERFLOW = "the gradients of fp32 adapters on fp16 layers would underflow, without autocast"


def describe(layers: Sequence[Any]) -> list[str]:
    """For the report."""
    ranks = sorted({one.rank for layer in layers if (one := lora.adapter_of(layer))})
    words = [f"LoRA of rank {' and '.join(map(str, ranks))}"] if ranks else []
    return words + ["NF4"] * nf4.is_4bit(lora.base_of(layers[0]))


def form_of(formula: Formula, down: Any, dtype: torch.dtype, fp8: bool) -> Form:
    """From the last base layer, as if adapters were off. `with_factors` adds them."""
    units = down.in_features if nf4.is_4bit(down) else 0
    order = children.weight_order(down)
    assert order is not None
    return Form(formula.activation, formula.layout, order, dtype, fp8, nf4_units=units)


def with_factors(form: Form, ranks: Sequence[int], factors: Sequence[Tensor]) -> Form:
    if not factors:
        return form
    is_wide = form.dtype != torch.float32 and any(one.dtype != form.dtype for one in factors)
    return Form(*form[:6], tuple(ranks), is_wide, form.nf4_units)


def _biases(bases: Sequence[Any], x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Of 4-bit layers, whose weights do not show their sizes."""
    if all(base.bias is None for base in bases):
        return []
    return [
        x.new_zeros(base.out_features, dtype=dtype) if base.bias is None else base.bias
        for base in bases
    ]


def run(
    formula: Formula, layers: Sequence[Any], x: Tensor, policy: Policy, calls: Tensor | None
) -> Tensor | str:
    """The down projection's result, or why there is none. `children.obstacle` has found nothing."""
    for layer in layers:
        lora.unmerge_if_disabled(layer)
    bases = [lora.base_of(layer) for layer in layers]
    is_4bit, nf4_scales = nf4.is_4bit(bases[0]), []
    own_type = nf4.compute_type(bases[0], x.dtype) if is_4bit else x.dtype
    autocast = autograd.autocast_type(x)
    form = form_of(formula, bases[-1], autocast or own_type, policy.fp8)
    adapters = [lora.adapter_of(layer) for layer in layers]
    if (
        x.dtype == torch.float32 != form.dtype
        and any(one is not None for one in adapters)
        and not autocast
    ):
        return _WIDER_ADAPTERS
    if is_4bit:
        check_width(x, bases[0].in_features)
        for base in bases:
            if (found := nf4.scales(base, x.device)) is None:
                return _NO_SCALES
            nf4_scales += found
        params = [nf4.codes(base) for base in bases] + _biases(bases, x, form.dtype)
    else:
        params = children.params(bases)[0]
    if problem := generated.obstacle([x, *params], policy, form):
        return problem

    pairs = [adapter.factors(x) if adapter else [] for adapter in adapters]
    factors = [factor for pair in pairs for factor in pair]
    for factor in factors:
        if not generated.is_plain(factor) or factor.dtype not in DTYPES:
            return f"an adapter's factor is a {type(factor).__name__} of {factor.dtype}"
    form = with_factors(form, [pair[0].shape[0] if pair else 0 for pair in pairs], factors)
    if form.fp32_factors and form.dtype == torch.float16 and not autocast:
        return _WOULD_UNDERFLOW

    scales = [float(one.scale) if one else 0.0 for one in adapters] if factors else []
    rates = [one.rate() if one else 0.0 for one in adapters] if factors else []
    seed = constants.draw_seed(x.device) if any(rate > 0 for rate in rates) else None
    given = constants.Constants(scales, rates, seed, nf4_scales)
    y = generated.run_form([x, *params, *factors], form, policy, calls, given)
    return y.to(x.dtype) if is_4bit else y
