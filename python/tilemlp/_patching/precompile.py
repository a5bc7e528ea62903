"""Fills the cache with what a patched model will need, without running the model."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tilemlp._building import cache
from tilemlp._patching import adapted, children, lora, nf4
from tilemlp._patching.experts import stack
from tilemlp._patching.experts.forward import ExpertsForward
from tilemlp._patching.forward import Forward
from tilemlp._patching.patch import require_module
from tilemlp._patching.replacement import installed
from tilemlp._patching.structure import linear_sizes
from tilemlp._paths.layer import DTYPES, Form, Layer


def _card(target: str | None, device: torch.device) -> cache.Capability | None:
    if target is None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f'tilemlp: the weights are on {device}, so give a target like "sm_90"')
        return torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    if target == "cpu":
        return None
    found = re.fullmatch(r"sm_(\d{1,2})(\d)a?", target) if isinstance(target, str) else None
    if not found or int(found[1]) < 8:
        raise ValueError(f'tilemlp: target must be "cpu", or "sm_80" or later, not {target!r}')
    return int(found[1]), int(found[2])


def _bundles(
    forward: Forward, target: str | None, dtype: torch.dtype | None, ranks: int | None
) -> Iterator[tuple[Layer, cache.Capability | None]]:
    """One for each width of slice that a rank will hold, with any adapters on and off."""
    forward.refresh()
    formula = forward.finding.formula
    if formula is None or forward.why_not_generated() is not None:
        return
    layers: list[Any] = children.layers(forward.module, formula)
    down = layers[-1].weight
    base = lora.base_of(layers[-1])
    dtype = dtype or (
        nf4.compute_type(base, nf4.widened_type(base)) if nf4.is_4bit(base) else down.dtype
    )
    if dtype not in DTYPES:
        return
    if forward.policy.fp8 and dtype == torch.float32:
        raise ValueError("tilemlp: FP8 needs bf16 or fp16 around it, so give one as dtype")
    if ranks is None:
        ranks = down.device_mesh.size(-1) if forward.is_tensor_parallel else 1

    sizes = linear_sizes(layers[-1])
    assert sizes is not None
    plain = adapted.form_of(formula, base, dtype, forward.policy.fp8)
    adapters = [lora.adapter_of(layer) for layer in layers]
    factors = [factor.weight for one in adapters if one for factor in (one.a, one.b)]
    whole = adapted.with_factors(plain, [one.rank if one else 0 for one in adapters], factors)
    has_bias = any(layer.bias is not None for layer in layers)
    for units in {len(part) for part in torch.empty(sizes[0], device="meta").chunk(ranks)}:
        for form in (whole, plain):
            yield Layer(form, formula.hidden, units, has_bias), _card(target, down.device)


def _top_k(model: nn.Module, name: str) -> int:
    """Experts learn it only from a call, but the block that holds them and their router know."""
    holder = model.get_submodule(name.replace(".base_layer", "").rpartition(".")[0])
    for part in holder.modules():
        for value in (
            getattr(part, "top_k", None),
            getattr(getattr(part, "config", None), "num_experts_per_tok", None),
        ):
            if isinstance(value, int):
                return value
    raise ValueError(
        f"tilemlp: nothing says to how many of {name or 'the experts'} a token goes: give top_k"
    )


def _routed_bundles(
    forward: ExpertsForward, target: str | None, dtype: torch.dtype | None, top_k: int
) -> Iterator[tuple[Layer, cache.Capability | None]]:
    forward.refresh()
    formula = forward.formula
    if formula is not None and forward.why_never_generated() is None:
        down = stack.stored(forward.module)[formula.linears[-1]]
        order, dtype = formula.weight_order, dtype or down.dtype
        form = Form(formula.activation, formula.layout, order, dtype, routed=True)
        layer = Layer(form, formula.hidden, formula.units, any(formula.biases))
        yield layer._replace(experts=(formula.count, top_k)), _card(target, down.device)


def precompile(
    model: nn.Module,
    *,
    target: str | None = None,
    dtype: torch.dtype | None = None,
    tensor_parallel: int | None = None,
    top_k: int | None = None,
) -> list[Path]:
    """Compiles the kernels of every patched MLP in `model` into the cache, and returns their files.

    `target` is "cpu" or a kind of card, such as "sm_90", and `dtype` is the type to compute in.
    Both default to the weights'. `tensor_parallel` is the number of ranks that will split each MLP.
    `top_k` is the number of routed experts that a token goes to, if their router does not say. The
    model may be on the meta device, and no GPU is needed.
    """
    require_module(model)
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"tilemlp: there are no kernels for {dtype!r}")
    for option, value in (("tensor_parallel", tensor_parallel), ("top_k", top_k)):
        if value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"tilemlp: {option} must be a positive integer, not {value!r}")
    forwards = {name: one for name, module in model.named_modules() if (one := installed(module))}
    if not forwards:
        raise ValueError(
            f"tilemlp: this {type(model).__name__} has no patched MLP; call patch first"
        )
    bundles: list[tuple[Layer, cache.Capability | None]] = []
    for name, forward in forwards.items():
        if isinstance(forward, ExpertsForward):
            bundles += _routed_bundles(forward, target, dtype, top_k or _top_k(model, name))
        elif isinstance(forward, Forward):
            bundles += _bundles(forward, target, dtype, tensor_parallel)
    return [cache.library_for(layer.spec(), card) for layer, card in dict.fromkeys(bundles)]
