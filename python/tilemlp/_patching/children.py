"""What an MLP's children are right now. Adapters, hooks and wrappers arrive after `patch`."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from tilemlp import _sharding
from tilemlp._patching import subclasses
from tilemlp._patching.formula import Formula
from tilemlp._paths import generated, parallel

_LINEAR_FORWARD = nn.Linear.forward  # which a library may replace later


def weight_order(layer: nn.Module) -> str | None:
    """How a layer that is nothing but a product and a bias stores its weight."""
    kind = type(layer)
    if kind.forward is _LINEAR_FORWARD:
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


def _is_intercepted(part: nn.Module) -> bool:
    """By anything but ZeRO-3 or a tensor-parallel plan, whose work we do ourselves."""
    if part._backward_hooks or part._backward_pre_hooks:
        return True
    own = [part.forward] if "forward" in part.__dict__ else []
    if not (own or part._forward_pre_hooks or part._forward_hooks):
        return False
    hooks = [*part._forward_pre_hooks.values(), *part._forward_hooks.values()]
    others = own + [hook for hook in hooks if not _sharding.is_zero3_hook(hook)]
    return not all(isinstance(part, nn.Linear) and parallel.is_style(one) for one in others)


def _has_global_hooks() -> bool:
    """PyTorch's own only observe, and a profiler should not change what it measures."""
    hooks = [
        *every_module._global_forward_pre_hooks.values(),
        *every_module._global_forward_hooks.values(),
        *every_module._global_backward_pre_hooks.values(),
        *every_module._global_backward_hooks.values(),
    ]
    return not all(str(getattr(hook, "__module__", "")).startswith("torch.") for hook in hooks)


def _first_intercepted(parts: Iterable[tuple[str, nn.Module]]) -> str | None:
    for name, part in parts:
        if _is_intercepted(part):
            return name
    return None


def obstacle(module: nn.Module, formula: Formula, training: bool = False) -> str | None:
    """Why the children must really be called. `training` asks as if every dropout were on."""
    linears = layers(module, formula)
    orders = [weight_order(layer) for layer in linears]
    for name, layer, order in zip(formula.linears, linears, orders, strict=True):
        if order is None:
            return f"{name} is a {type(layer).__module__}.{type(layer).__name__}"
        if order != orders[0]:
            return "its layers store their weights in different orders"
    for name in formula.inner:
        dropout = module.get_submodule(name)
        if dropout.p and (training or dropout.training):
            return f"{name} is a dropout inside it"
    skipped = [(n, part) for n, part in module.named_modules() if n and n not in formula.trailing]
    hooked = _first_intercepted(skipped)
    if hooked is not None:
        return f"{hooked} has a hook, or a forward of its own"
    return "there is a hook on all modules" if _has_global_hooks() else None


def params(module: nn.Module, formula: Formula) -> tuple[list[Tensor], str]:
    """In a bundle's order, and how the weights are stored."""
    linears = layers(module, formula)
    order = weight_order(linears[0])
    assert order is not None
    weights, biases = [layer.weight for layer in linears], [layer.bias for layer in linears]
    if weights[0].dim() == 3:  # gate and up, stacked on an axis of their own
        weights[0] = weights[0].flatten(0, 1)
        biases[0] = None if biases[0] is None else biases[0].flatten()
    return generated.with_biases(weights, biases, order), order


def last_layer(module: nn.Module, formula: Formula) -> nn.Module | None:
    """The down layer, if the generic path's backward needs its gradients but not its value.

    That is so only while everything after it is known to be linear: plain LoRA, and dropout.
    """
    layer = down = layers(module, formula)[-1]
    kind = type(down)
    is_lora = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
    if is_lora and not getattr(down, "lora_variant", True):
        layer = down.base_layer
    # Only the projections are known to come before it.
    before = tuple(f"{name}." for name in formula.linears[:-1])
    after = [(n, m) for n, m in module.named_modules() if n and not f"{n}.".startswith(before)]
    if weight_order(layer) != "out_in" or _first_intercepted(after) is not None:
        return None
    if _has_global_hooks() or not generated.is_plain(layer.weight):
        return None
    return layer
