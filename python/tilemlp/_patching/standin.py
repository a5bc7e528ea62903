"""A copy of a module that runs its own forward with none of its weights.

The copy has the module's real sizes, but its linear layers are sparse random maps in float64. So it
is cheap, and it works when the weights are on the meta device, sharded, quantised or adapted.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from copy import deepcopy
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from tilemlp import _sharding
from tilemlp._patching.structure import is_stacked, linear_sizes
from tilemlp._tracing.probes import noise

_MAX_OTHER_ELEMENTS = 1 << 22
_MIXED_IN = ("torch.distributed.fsdp", "torch.nn.utils.parametrize")
_READS = "_tilemlp_reads"

# Hooks and the like, and whatever would call the original.
_LEFT_OUT = frozenset(
    {*vars(nn.Module()), "forward", "_old_forward", "_compiled_call_impl", _sharding.FLAT_PARAMETER}
)


class Linear(nn.Module):
    """Every input reaches some output, and every output depends on some input."""

    def __init__(self, inputs: int, outputs: int, stacked: bool) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.out_shape = (2, outputs // 2) if stacked else (outputs,)
        depth = -(-inputs // outputs)
        self.sources = torch.randperm(depth * outputs) % inputs
        self.factors = noise(depth, outputs) / depth**0.5
        # Only for a forward that looks at them; one that computes with them has no formula.
        self.weight = noise(inputs).expand(*self.out_shape, inputs)
        self.bias = noise(*self.out_shape)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(f"a layer of {self.in_features} inputs was given {x.shape[-1]}")
        picked = x.gather(-1, self.sources.expand(*x.shape[:-1], -1))
        y = (picked.unflatten(-1, self.factors.shape) * self.factors.to(x.dtype)).sum(-2)
        return y.unflatten(-1, self.out_shape)


class Dropout(nn.Module):
    """Nothing, until it is asked to leave a mark that shows where it acts."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p, self.marks = p, False

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.linspace(2, 3, x.shape[-1], dtype=x.dtype) if self.marks else x


def is_dropout(module: nn.Module) -> TypeGuard[nn.Dropout]:
    return isinstance(module, nn.Dropout) and type(module).forward is nn.Dropout.forward


def kind_of(module: nn.Module) -> type[nn.Module]:
    """Its class, without those that FSDP2 and parametrizations mix in."""
    return next(k for k in type(module).__mro__ if not k.__module__.startswith(_MIXED_IN))


def attributes(module: nn.Module) -> dict[str, Any]:
    """All that it holds, apart from its children."""
    held = {**vars(module), **dict(module._parameters.items()), **module._buffers}
    return {name: value for name, value in held.items() if name not in _LEFT_OUT}


@functools.cache
def _noting_reads(kind: Any) -> type[nn.Module]:
    def read(self: nn.Module, name: str) -> Any:
        object.__getattribute__(self, _READS).add(name)
        return kind.__getattribute__(self, name)

    return type(kind.__name__, (kind,), {"__getattribute__": read, "__module__": kind.__module__})


def shell(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    """A `kind` with the module's attributes, but without its tensors, children and hooks."""
    copy: nn.Module = object.__new__(kind)
    state = object.__getattribute__(copy, "__dict__")
    state.update(vars(nn.Module()), **{_READS: set()})
    for name, value in attributes(module).items():
        if inspect.ismethod(value) and value.__self__ is module:
            state[name] = value.__func__.__get__(copy)
        elif not isinstance(value, Tensor):
            state[name] = type(value)(value) if type(value) in (list, dict) else value
    return copy


def _like(tensor: Tensor) -> Tensor:
    shape = getattr(tensor, "ds_shape", tensor.shape)
    if torch.Size(shape).numel() > _MAX_OTHER_ELEMENTS:
        raise ValueError(f"it holds a tensor of shape {tuple(shape)} outside its linear layers")
    if tensor.is_floating_point():
        return 0.5 + noise(*shape).abs()
    return torch.ones(shape, dtype=tensor.dtype, device="cpu")


def _scripted_copy(module: nn.Module) -> nn.Module:
    if module.state_dict():
        raise ValueError("a scripted module in it holds tensors")
    return deepcopy(module)


class StandIn:
    """It lacks the attributes and children that `left_out` names, for its user to supply."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., Tensor], left_out: Collection[str] = ()
    ) -> None:
        self._left_out = left_out
        self._tensors: list[tuple[str, str, bool]] = []  # part, name, and whether it is trained
        self.reads: dict[str, set[str]] = {}  # for each part, the attributes that forward has read
        self.root = self._copy(module, "")
        self.forward = functools.partial(forward, self.root)

    def _copy(self, module: nn.Module, path: str) -> nn.Module:
        kind: Any = kind_of(module)
        prefix = path and f"{path}."
        is_torchs = kind.__module__.startswith("torch.")  # which hold little, and resist subclasses
        copy = shell(module, kind if is_torchs else _noting_reads(kind))
        self.reads[path] = set(attributes(module)) if is_torchs else vars(copy)[_READS]
        for name, value in attributes(module).items():
            if isinstance(value, Tensor) and prefix + name not in self._left_out:
                self._tensors.append(
                    (path, name, name in module._parameters or value.requires_grad)
                )
                vars(copy)[name] = _like(value)
        for name, child in module._modules.items():
            if child is None or prefix + name in self._left_out:
                copy._modules[name] = None
            elif sizes := linear_sizes(child):
                copy._modules[name] = Linear(*sizes, is_stacked(child))
            elif is_dropout(child):
                copy._modules[name] = Dropout(child.p)
                self.reads[prefix + name] = {"p"}
            elif isinstance(child, torch.jit.ScriptModule):
                copy._modules[name] = _scripted_copy(child)
                self.reads[prefix + name] = {"_c"}
            else:
                copy._modules[name] = self._copy(child, prefix + name)
        return copy

    def other_tensors(self) -> list[str]:
        """The parameters outside its linear layers, and the buffers that forward has read."""
        return [
            f"{path}.{name}".lstrip(".")
            for path, name, is_trained in self._tensors
            if is_trained or not self.reads[path].isdisjoint((name, "_buffers"))
        ]

    def set_training(self, training: bool) -> None:
        for part in self.root.modules():
            part.training = training

    def state(self) -> list[object]:
        """Changes if forward stores anything on the module, or updates one of its tensors."""
        return [
            (name, id(value), value._version if isinstance(value, Tensor) else _length(value))
            for part in self.root.modules()
            if not isinstance(part, torch.jit.ScriptModule)  # which caches its methods there
            for name, value in vars(part).items()
            if name != "training"
        ]


def _length(value: object) -> int | None:
    return len(value) if isinstance(value, list | dict) else None
