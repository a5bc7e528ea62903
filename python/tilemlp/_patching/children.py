"""What an MLP's children are right now. Adapters, hooks and wrappers arrive after `patch`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from tilemlp import _lookup, _sharding
from tilemlp._patching import lora, nf4, subclasses
from tilemlp._patching.formula import Formula
from tilemlp._paths import generated, parallel

_LINEAR_FORWARD = nn.Linear.forward  # which a library may replace later


def weight_order(layer: nn.Module) -> str | None:
    """How a layer that is nothing but a product and a bias stores its weight."""
    kind = type(layer)
    if kind.__call__ is not nn.Module.__call__:
        return None
    if kind.forward is _LINEAR_FORWARD or nf4.is_4bit(layer):
        return "out_in"
    is_conv1d = kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"
    if is_conv1d:
        return "in_out"
    return "out_in" if subclasses.is_plain(layer) else None


def layers(module: nn.Module, formula: Formula) -> list[Any]:
    """The linear ones, in a bundle's order."""
    found = []
    for name in formula.linears:
        layer: Any = module
        for step in name.split("."):
            layer = layer._modules[step]
        found.append(layer)
    return found


def _are_stock(linears: Sequence[nn.Module]) -> bool:
    """Whether all are `nn.Linear` itself, so that what holds for one's class holds for all."""
    for layer in linears:  # noqa: SIM110 (a generator costs more than the loop)
        if type(layer) is not nn.Linear:
            return False
    return True


def is_adapted(linears: Sequence[nn.Module]) -> bool:
    """Whether any is one of PEFT's LoRA layers, or of bitsandbytes' 4-bit ones."""
    return not _are_stock(linears) and any(lora.is_lora(one) or nf4.is_4bit(one) for one in linears)


def _is_intercepted(part: nn.Module, is_ours: Callable[[Any], bool] = parallel.is_style) -> bool:
    """By anything but ZeRO-3, and the hooks of a linear layer whose work we see to ourselves."""
    if part._backward_hooks or part._backward_pre_hooks:
        return True
    if not (part._forward_pre_hooks or part._forward_hooks or "forward" in part.__dict__):
        return False
    own = [part.forward] if "forward" in part.__dict__ else []
    hooks = [*part._forward_pre_hooks.values(), *part._forward_hooks.values()]
    others = own + [hook for hook in hooks if not _sharding.is_zero3_hook(hook)]
    return not all(isinstance(part, nn.Linear) and is_ours(one) for one in others)


def _is_pytorchs(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.")


def _has_global_hooks() -> bool:
    """PyTorch's own only observe, and a profiler should not change what it measures."""
    for table in (
        every_module._global_forward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_backward_pre_hooks,
        every_module._global_backward_hooks,
    ):
        if table and not all(_is_pytorchs(hook) for hook in table.values()):
            return True
    return False


def _first_intercepted(parts: Iterable[tuple[str, nn.Module]]) -> str | None:
    for name, part in parts:
        if _is_intercepted(part):
            return name
    return None


def _is_never_ours(_: object) -> bool:
    return False


def _adapter_obstacle(name: str, layer: Any, base: Any, training: bool) -> str | None:
    """A tensor-parallel plan counts as a hook here, since the kernels cannot split these layers."""
    if nf4.is_4bit(base) and (problem := nf4.obstacle(base)):
        return f"{name} {problem}"
    called: list[Any] = [(layer, _is_never_ours), (base, _is_never_ours)]
    if adapter := lora.adapter_of(layer):
        if problem := lora.obstacle(layer, adapter, training):
            return f"{name} has {problem}"
        called.append((adapter.dropout, _is_never_ours))
        for factor in (adapter.a, adapter.b):
            for part in factor.modules() if factor._modules else [factor]:
                called.append((part, _sharding.is_fsdp_hook))
    for part, is_ours in called:
        if _is_intercepted(part, is_ours):
            return f"{name} has a hook, or a forward of its own"
    return None


def _layer_obstacle(names: Sequence[str], linears: Sequence[Any], training: bool) -> str | None:
    if _are_stock(linears) and weight_order(linears[0]):
        return None
    bases = [lora.base_of(layer) for layer in linears]
    orders = [weight_order(base) for base in bases]
    for name, base, order in zip(names, bases, orders, strict=True):
        if order is None:
            return f"{name} is a {type(base).__module__}.{type(base).__name__}"
        if order != orders[0]:
            return "its layers store their weights in different orders"
    if not is_adapted(linears):
        return None
    kinds = [nf4.is_4bit(base) and nf4.compute_type(base, torch.float32) for base in bases]
    if any(kind != kinds[0] for kind in kinds):
        return "only some of its layers are 4-bit, or they compute in different types"
    for name, layer, base in zip(names, linears, bases, strict=True):
        if problem := _adapter_obstacle(name, layer, base, training):
            return problem
    return None


def obstacle(
    module: nn.Module, formula: Formula, linears: Sequence[Any], training: bool
) -> str | None:
    """Why the children must really be called. `training` asks as if every dropout were on."""
    if problem := _layer_obstacle(formula.linears, linears, training):
        return problem
    for name in formula.inner:
        dropout = module.get_submodule(name)
        if dropout.p and (training or dropout.training):
            return f"{name} is a dropout inside it"
    return hook_obstacle(_skipped(module, formula))


def hook_obstacle(parts: Iterable[tuple[str, nn.Module]]) -> str | None:
    """Why the kernels may not stand in for these parts."""
    hooked = _first_intercepted(parts)
    if hooked is not None:
        return f"{hooked} has a hook, or a forward of its own"
    return "there is a hook on all modules" if _has_global_hooks() else None


def _skipped(module: nn.Module, formula: Formula, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """The parts that the kernels stand in for, without the insides of LoRA layers."""
    found = []
    for name, part in module._modules.items():
        if part is not None and prefix + name not in formula.trailing:
            found.append((prefix + name, part))
            if part._modules and not (prefix + name in formula.linears and lora.is_lora(part)):
                found += _skipped(part, formula, f"{prefix}{name}.")
    return found


def params(linears: Sequence[Any]) -> tuple[list[Tensor], str]:
    """Of plain layers, in a bundle's order, and how the weights are stored."""
    order = weight_order(linears[0])
    assert order is not None
    weights = [_lookup.parameter(layer, "weight") for layer in linears]
    biases = [_lookup.parameter(layer, "bias") for layer in linears]
    if weights[0].dim() == 3:  # gate and up, stacked on an axis of their own
        weights[0] = weights[0].flatten(0, 1)
        biases[0] = None if biases[0] is None else biases[0].flatten()
    return generated.with_biases(weights, biases, order), order


def last_layer(module: nn.Module, formula: Formula) -> nn.Module | None:
    """The down layer, if the generic path's backward needs its gradients but not its value.

    That is so only while everything after it is known to be linear: plain LoRA, and dropout.
    """
    layer = down = layers(module, formula)[-1]
    if lora.is_lora(down) and not getattr(down, "lora_variant", True):
        layer = down.base_layer
    # Only the projections are known to come before it.
    before = tuple(f"{name}." for name in formula.linears[:-1])
    after = [(n, m) for n, m in module.named_modules() if n and not f"{n}.".startswith(before)]
    if (
        weight_order(layer) != "out_in"
        or nf4.is_4bit(layer)
        or _first_intercepted(after) is not None
    ):
        return None
    if _has_global_hooks() or not generated.is_plain(layer.weight):
        return None
    return layer
