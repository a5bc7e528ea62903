"""A copy of a module that runs its own forward with none of its weights.

The copy has the module's real sizes, but its linear layers are sparse random maps in float64. So it
is cheap, and it works when the weights are on the meta device, sharded, quantised or adapted.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilemlp import _sharding

_MAX_OTHER_ELEMENTS = 1 << 22
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_REBOUND = ("forward", "_old_forward", "_compiled_call_impl")  # these would call the original
_FSDP_PACKAGE = "torch.distributed.fsdp"


def linear_sizes(module: nn.Module | None) -> tuple[int, int] | None:
    """(in, out) of anything that stands for a linear layer. Hugging Face's Conv1D has nx and nf."""
    for names in (("in_features", "out_features"), ("nx", "nf")):
        first, second = (getattr(module, name, None) for name in names)
        if isinstance(first, int) and isinstance(second, int) and min(first, second) > 0:
            # Some MLPs state their sizes under the same names.
            children = module.children() if module is not None else ()
            is_chain = sum(linear_sizes(child) is not None for child in children) > 1
            return None if is_chain else (first, second)
    return None


def noise(*shape: int) -> Tensor:
    """Not from `randn`, whose type and device DeepSpeed overrides while it builds a model."""
    return torch.normal(0.0, 1.0, shape, dtype=torch.float64)


class Linear(nn.Module):
    """Every input reaches some output, and every output depends on some input."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        depth = -(-inputs // outputs)
        self.sources = torch.randperm(depth * outputs) % inputs
        self.factors = noise(depth, outputs) / depth**0.5
        # Only for a forward that looks at them; one that computes with them matches no formula.
        self.weight, self.bias = noise(inputs).expand(outputs, inputs), noise(outputs)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(f"a layer of {self.in_features} inputs was given {x.shape[-1]}")
        picked = x.gather(-1, self.sources.expand(*x.shape[:-1], -1))
        return (picked.unflatten(-1, self.factors.shape) * self.factors.to(x.dtype)).sum(-2)


class Dropout(nn.Module):
    """Nothing, until it is asked to leave a mark that shows where it acts."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p, self.marks = p, False

    @staticmethod
    def mark(x: Tensor) -> Tensor:
        return x * torch.linspace(2, 3, x.shape[-1], dtype=x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.mark(x) if self.marks else x


def _like(tensor: Tensor) -> Tensor:
    shape = getattr(tensor, "ds_shape", tensor.shape)
    if torch.Size(shape).numel() > _MAX_OTHER_ELEMENTS:
        raise ValueError(f"it holds a tensor of shape {tuple(shape)} outside its linear layers")
    if tensor.is_floating_point():
        return 0.5 + noise(*shape).abs()
    return torch.ones(shape, dtype=tensor.dtype, device="cpu")


class StandIn:
    def __init__(self, module: nn.Module, forward: Callable[..., Tensor]) -> None:
        self.other_tensors: list[str] = []
        self.root = self._copy(module, "")
        self.forward = functools.partial(forward, self.root)

    def _copy(self, module: nn.Module, prefix: str) -> nn.Module:
        """Without hooks, and without the class that FSDP2 mixes in."""
        kind = next(k for k in type(module).__mro__ if not k.__module__.startswith(_FSDP_PACKAGE))
        copy: nn.Module = object.__new__(kind)
        vars(copy).update(vars(nn.Module()))
        tensors: dict[str, Any] = {**dict(module._parameters.items()), **module._buffers}
        for name, value in (vars(module) | tensors).items():
            if name in _MODULE_INTERNALS or name in _REBOUND or name == _sharding.FLAT_PARAMETER:
                continue
            if isinstance(value, Tensor):
                self.other_tensors.append(prefix + name)
                value = _like(value)
            elif inspect.ismethod(value) and value.__self__ is module:
                value = value.__func__.__get__(copy)
            vars(copy)[name] = type(value)(value) if type(value) in (list, dict) else value
        for name, child in module._modules.items():
            if child is None:
                copy._modules[name] = None
            elif sizes := linear_sizes(child):
                copy._modules[name] = Linear(*sizes)
            elif type(child) is nn.Dropout:
                copy._modules[name] = Dropout(child.p)
            else:
                copy._modules[name] = self._copy(child, f"{prefix}{name}.")
        return copy

    def set_training(self, training: bool) -> None:
        for part in self.root.modules():
            part.training = training

    def state(self) -> list[object]:
        """Changes if forward stores anything on the module, or updates one of its tensors."""
        return [
            (name, id(value), value._version if isinstance(value, Tensor) else _length(value))
            for part in self.root.modules()
            for name, value in vars(part).items()
            if name != "training"
        ]


def _length(value: object) -> int | None:
    return len(value) if isinstance(value, list | dict) else None
