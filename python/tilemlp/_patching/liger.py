"""Working beside Liger, whose model patch also gives each MLP a new forward.

Liger is not imported here: it is known by the names of its functions.
"""

import functools
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MARK = "_tilemlp_patched"  # on an MLP that is expected to run our forward


def _silu_mul(gate: Tensor, up: Tensor, gate_factor: float = 1, factor: float = 1) -> Tensor:
    if (gate_factor, factor) == (1, 1):
        return functional.silu(gate) * up
    return functional.silu(gate * gate_factor) * up * factor


def _gelu_mul(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


def _routed(x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    y = torch.zeros_like(x)
    for expert, pair in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        tokens, places = torch.where(index == expert)
        gate, up = functional.linear(x[tokens], pair[0]).chunk(2, -1)
        rows = functional.linear(_silu_mul(gate, up), pair[1]) * weights[tokens, places, None]
        y = y.index_add(0, tokens, rows.to(y.dtype))
    return y


def _whole(fn: Any, mlp_module: nn.Module, x: Tensor, **tiling: Any) -> Tensor:
    return without_triton(fn.__func__)(fn.__self__, mlp_module, x)


_IN_PYTORCH = {
    "LigerSiLUMulFunction": types.SimpleNamespace(apply=_silu_mul),
    "LigerGELUMulFunction": types.SimpleNamespace(apply=_gelu_mul),
    "LigerFusedMoEFunction": types.SimpleNamespace(apply=_routed),
    "apply_tiled_mlp": _whole,
}


def _is_ligers(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("liger_kernel.")


@functools.cache
def _with_pytorch(forward: types.FunctionType) -> Callable[..., Any]:
    """Its helpers in the same file are replaced likewise."""
    home = forward.__globals__
    named: list[Any] = [home.get(name) for name in forward.__code__.co_names]
    helpers = [one for one in named if getattr(one, "__globals__", None) is home]
    names = home | {one.__name__: _with_pytorch(one) for one in helpers} | _IN_PYTORCH
    return types.FunctionType(
        forward.__code__, names, None, forward.__defaults__, forward.__closure__
    )


def without_triton(forward: Callable[..., Any]) -> Callable[..., Any]:
    """If it is Liger's, a copy that calls PyTorch instead of Liger's kernels, and does not tile."""
    is_ligers = isinstance(forward, types.FunctionType) and _is_ligers(forward)
    return _with_pytorch(forward) if is_ligers else forward


class _Watch:
    """A hook on the model, since an MLP that has lost our forward runs none of our code."""

    def __init__(self, mlps: list[nn.Module]) -> None:
        self.mlps = mlps

    def __call__(self, model: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._check()

    def _check(self) -> None:
        lost = [mlp for mlp in self.mlps if type(vars(mlp).get("forward")) is types.MethodType]
        lost = [mlp for mlp in lost if _is_ligers(mlp.forward) and vars(mlp).pop(_MARK, False)]
        if lost:
            is_geglu = "LigerGELUMulFunction" in lost[0].forward.__code__.co_names
            setting = "geglu" if is_geglu else "swiglu"
            warnings.warn(
                f"tilemlp: Liger's patch has replaced the forward of {len(lost)} MLPs, which "
                f"now run untiled. Give Liger {setting}=False (with transformers' Trainer, "
                f'liger_kernel_config={{"{setting}": False}}), or call tilemlp.patch after it.',
                stacklevel=2,
            )


def _models(model: nn.Module) -> Iterable[nn.Module]:
    """Liger patches only transformers' models. PEFT skips a head's hooks, but not its base's."""
    for module in model.modules():
        if hasattr(type(module), "base_model_prefix") and module.base_model is module:
            yield module


def stop_watching(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARK, None)
        for key, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, _Watch):
                del module._forward_pre_hooks[key]


def watch(model: nn.Module, patched: Iterable[nn.Module]) -> None:
    """Has the next step warn, once, if Liger takes some of those MLPs back."""
    stop_watching(model)
    unwatched = set(patched)
    for mlp in unwatched:
        vars(mlp)[_MARK] = True
    for base in reversed(list(_models(model))):
        if mlps := [module for module in base.modules() if module in unwatched]:
            base.register_forward_pre_hook(_Watch(mlps))
            unwatched.difference_update(mlps)
