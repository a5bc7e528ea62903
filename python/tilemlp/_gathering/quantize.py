"""Finds a model's MLP weights, and has FSDP2 gather them as FP8."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from tilemlp import _sharding
from tilemlp._gathering.fp8 import FORMATS
from tilemlp._gathering.weight import QuantizedGatherWeight, unwrapped
from tilemlp._patching import recognise, structure
from tilemlp._patching.likeness import Memo
from tilemlp._patching.patch import require_module
from tilemlp._patching.replacement import installed
from tilemlp._paths import generated


def _mlp_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    memo: Memo[recognise.Finding] = Memo()
    for name, module in model.named_modules():
        is_nested = structure.is_named_like_an_mlp(module) and structure.nested(module)
        if not structure.direct(module) and not is_nested:
            continue
        forward = installed(module)
        own = (forward and forward.rebound) or type(module).forward
        if recognise.examine(module, own, memo).token_wise:
            for layer_name in (
                structure.all_linears(module) if is_nested else structure.own_linears(module)
            ):
                layer: Any = module.get_submodule(layer_name)
                base = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
                yield f"{name}.{layer_name}".lstrip("."), base


def _weight_of(name: str, layer: nn.Module) -> Tensor:
    weight = layer._parameters.get("weight")
    if weight is None:
        problem = "has no Parameter called weight"
    elif not isinstance(weight, QuantizedGatherWeight) and not generated.is_plain(weight):
        problem = f"has a weight that is a {type(weight).__name__}"
    elif weight.dim() != 2 or not weight.is_floating_point() or weight.itemsize < 2:
        problem = f"has a {weight.dtype} weight of shape {tuple(weight.shape)}"
    else:
        return weight
    raise TypeError(
        f"tilemlp: quantize_gather needs plain floating-point matrices of 16 bits or more, "
        f"but {name} {problem}"
    )


def _local(tensor: Any) -> Tensor:
    return tensor._local_tensor if _sharding.is_distributed(tensor) else tensor


def _with_local(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """The same memory, so that a checkpoint can still be loaded into it in place."""
    local = change(_local(tensor).detach())
    if not _sharding.is_distributed(tensor):
        return local
    return type(tensor).from_local(
        local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )


def _wrapped(tensor: Tensor, format: str) -> Tensor:
    return QuantizedGatherWeight(unwrapped(tensor), format)


def _replacement(weight: Tensor, format: str) -> nn.Parameter:
    """With all that was set on the weight: a trainer's marks, its gradient and type, and hooks."""
    new = nn.Parameter(_wrapped(weight.detach(), format))
    vars(new).update(vars(weight) | vars(new))
    if getattr(weight, "grad_dtype", weight.dtype) != weight.dtype:
        new.grad_dtype = weight.grad_dtype  # type: ignore[attr-defined]
    new.grad = weight.grad
    # The tables are shared, so that the handles of the hooks still remove them.
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(weight, table):
            setattr(new, table, hooks)
    new.requires_grad_(weight.requires_grad)
    return new


def _formats(module: nn.Module, prefix: str) -> Iterator[tuple[str, str]]:
    """The `state_dict` key and the format of each wrapped weight that `module` itself holds."""
    for name, param in module._parameters.items():
        if isinstance(local := _local(param), QuantizedGatherWeight):
            yield prefix + name, local.format


def _save_plain(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, _format in _formats(module, prefix):
        if key in state and not isinstance(state[key], nn.Parameter):  # as with keep_vars
            state[key] = _with_local(state[key], unwrapped)


def _load_wrapped(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Or `assign=True` would put a plain weight back, and FSDP2 would gather all of its bytes."""
    for key, format in _formats(module, prefix):
        if isinstance(state.get(key), Tensor):
            state[key] = _with_local(state[key], partial(_wrapped, format=format))


def quantize_gather(model: nn.Module, format: str) -> list[str]:
    """Has FSDP2 gather the weights of every MLP in `model` as "fp8" or "mxfp8", and names them.

    Call it before `fully_shard`, and before making the optimizer: it replaces those Parameters.
    They keep their values, type and ties. Only the gathered copies are rounded, and those are
    widened again before any product, even one in FP8.
    Calling it again replaces the format.
    """
    require_module(model)
    if not isinstance(format, str) or format not in FORMATS:
        names = " or ".join(map(repr, FORMATS))
        raise ValueError(f"tilemlp: format must be {names}, not {format!r}")
    sharded = _sharding.first_sharded(model.named_modules())
    if sharded is not None or _sharding.zero3_among(model.parameters()):
        raise RuntimeError(
            f"tilemlp: {sharded or 'the model'} is already sharded. quantize_gather works only "
            "with fully_shard, and must be called before it"
        )

    replacements: dict[Tensor, nn.Parameter] = {}
    for name, layer in _mlp_layers(model):
        weight = _weight_of(name, layer)
        replacements[weight] = _replacement(weight, format)
    if not replacements:
        warnings.warn(f"quantize_gather found no MLP in this {type(model).__name__}", stacklevel=2)
    replaced = [name for name, param in model.named_parameters() if param in replacements]

    # Nothing has changed so far, so an error leaves the model as it was.
    for module in model.modules():
        held = {n: replacements[p] for n, p in module._parameters.items() if p in replacements}
        if held and _save_plain not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(_save_plain)
            module.register_load_state_dict_pre_hook(_load_wrapped)
        module._parameters.update(held)
    return replaced
