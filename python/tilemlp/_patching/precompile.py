"""Fills the cache with what a patched model will need, without running the model."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tilemlp._building import cache
from tilemlp._patching import adapted, children, lora, nf4
from tilemlp._patching.forward import Forward, installed
from tilemlp._patching.patch import require_module
from tilemlp._patching.structure import linear_sizes
from tilemlp._paths.layer import DTYPES, Layer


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
    plain = adapted.form_of(formula, layers, dtype, forward.policy.fp8)
    adapters = [lora.adapter_of(layer) for layer in layers]
    factors = [factor.weight for one in adapters if one for factor in (one.a, one.b)]
    whole = adapted.with_factors(plain, [one.rank if one else 0 for one in adapters], factors)
    has_bias = any(layer.bias is not None for layer in layers)
    for units in {len(part) for part in torch.empty(sizes[0], device="meta").chunk(ranks)}:
        for form in (whole, plain):
            yield Layer(form, formula.hidden, units, has_bias), _card(target, down.device)


def precompile(
    model: nn.Module,
    *,
    target: str | None = None,
    dtype: torch.dtype | None = None,
    tensor_parallel: int | None = None,
) -> list[Path]:
    """Compiles the kernels of every patched MLP in `model` into the cache, and returns their files.

    `target` is "cpu" or a kind of card, such as "sm_90", and `dtype` is the type to compute in.
    Both default to the weights'. `tensor_parallel` is the number of ranks that will split each MLP.
    The model may be on the meta device, and no GPU is needed.
    """
    require_module(model)
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"tilemlp: there are no kernels for {dtype!r}")
    ranks = tensor_parallel
    if ranks is not None and (type(ranks) is not int or ranks < 1):
        raise ValueError(f"tilemlp: tensor_parallel must be a positive integer, not {ranks!r}")
    forwards = [forward for module in model.modules() if (forward := installed(module))]
    if not forwards:
        raise ValueError(
            f"tilemlp: this {type(model).__name__} has no patched MLP; call patch first"
        )
    bundles = [one for forward in forwards for one in _bundles(forward, target, dtype, ranks)]
    return [cache.library_for(layer.spec(), card) for layer, card in dict.fromkeys(bundles)]
