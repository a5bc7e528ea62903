"""What DeepSpeed and FSDP need of a block that reads its children's weights, or runs them often.

Neither is imported here: a wrapper that was never imported has wrapped nothing.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _composable_state

from tilemlp import _lookup

FLAT_PARAMETER = "_flat_param"  # FSDP1's storage behind the weights, which no forward reads

_FSDP_MODULES = ("FSDPModule", "FullyShardedDataParallel")
_ZERO3_NOTES = ("ds_", "applied_pre_backward", "_external_params")


def _is_instance(value: object, module: str, *names: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names))


def is_distributed(tensor: Tensor) -> bool:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def first_sharded(modules: Iterable[tuple[str, nn.Module]]) -> str | None:
    """The name of a module that gathers and reduces for itself on every call."""
    for name, module in modules:
        if _is_instance(module, "torch.distributed.fsdp", *_FSDP_MODULES):
            return name
    return None


def unwrapped(layer: Any) -> Any:
    """The module inside FSDP1's wrapper."""
    is_wrapper = "_fsdp_wrapped_module" in layer._modules
    return layer._fsdp_wrapped_module if is_wrapper else layer


def is_unit(layer: nn.Module) -> bool:
    """Whether FSDP gathers its weights only while it is being called."""
    return type(layer) is not nn.Linear and first_sharded([("", layer)]) is not None


def is_fsdp_hook(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp.")


def weight_of(layer: Any, x: Tensor) -> Tensor:
    """A small linear layer's weight. One that is a unit of its own is called to hand out a copy.

    FSDP then gathers and reduces for it just as for an ordinary call. The input is a zero, whose
    gradient tells FSDP that this call's backward is over.
    """
    if not is_unit(layer):
        return _lookup.parameter(layer, "weight")
    inner = unwrapped(layer)
    vars(inner)["forward"] = lambda zero: inner.weight + zero
    try:
        return layer(torch.zeros((), device=x.device, requires_grad=x.requires_grad))
    finally:
        del vars(inner)["forward"]


class GroupMember:
    """Finds the member of a `fully_shard([...])` that holds a module, and gathers for it.

    If a member is called again after its group has finished, FSDP2 may free its weights and not
    gather them again before that call's backward.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self._sharded_count = module, 0
        self._member: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupMember, (self._module,)

    def gather_before_backward(self, y: Tensor) -> None:
        states = _composable_state._module_state_mapping
        if len(states) != self._sharded_count:
            self._sharded_count, self._member = len(states), self._find(list(states))
        if self._member is not None and y.requires_grad:
            y.register_hook(lambda _: self._member.unshard())

    def _find(self, sharded: list[Any]) -> Any:
        for one in sharded:
            is_unit = _is_instance(one, "torch.distributed.fsdp", "FSDPModule")
            is_grouped = is_unit and len(one._get_fsdp_state()._modules) > 1
            if is_grouped and self._module in one.modules():
                return one
        return None


def is_zero3_hook(hook: object) -> bool:
    """These only gather and release, which `hold_zero3` sees to."""
    origin = getattr(hook, "__module__", None) or ""
    return origin in ("deepspeed.runtime.zero.parameter_offload", "deepspeed.utils.nvtx")


def zero3_among(params: Iterable[Tensor]) -> list[Any]:
    if "deepspeed" not in sys.modules:
        return []
    return [param for param in params if hasattr(param, "ds_id")]


def zero3_in(module: nn.Module) -> list[Any]:
    is_in_use = "deepspeed.runtime.zero.parameter_offload" in sys.modules
    return zero3_among(module.parameters()) if is_in_use else []


def is_bookkeeping(attribute: object) -> bool:
    """What ZeRO-3 notes on a module changes between the passes, and is its own affair."""
    return isinstance(attribute, str) and attribute.startswith(_ZERO3_NOTES)


def _zero3_hooks(module: nn.Module) -> list[tuple[dict[int, Any], int]]:
    tables = module._forward_pre_hooks, module._forward_hooks
    return [(table, key) for table in tables for key, hook in table.items() if is_zero3_hook(hook)]


def _running_zero3_module(params: Sequence[Any]) -> Any:
    """The innermost module whose hooks have run, and will run again to release what it holds."""
    offload = sys.modules.get("deepspeed.runtime.zero.parameter_offload")
    stack = offload.FWD_MODULE_STACK if offload else []
    # Each engine leaves its model on the stack for good, whether it is running or not.
    if len(stack) < 2 or not any(map(is_zero3_hook, stack[-1]._forward_hooks.values())):
        return None
    module = stack[-1]
    is_needed = not params or any(param.ds_status.name != "AVAILABLE" for param in params)
    return module if is_needed or any(one is params[0] for one in module.parameters()) else None


def _external(module: nn.Module) -> dict[int, Tensor]:
    return vars(module).get("_external_params", {})


def hold_zero3(params: Sequence[Any]) -> None:
    """Has the running module keep partitioned `params` gathered, through each of its passes."""
    from deepspeed.runtime.zero.partition_parameters import register_external_parameter

    owner = _running_zero3_module(params)
    replaying = torch._C._current_graph_task_id() != -1
    for param in params:
        status = param.ds_status.name
        in_leaf = getattr(param, "ds_z3_leaf_module", None) is not None
        if status == "AVAILABLE" and (replaying or in_leaf or owner is None):
            continue
        if status == "INFLIGHT" or owner is None:
            raise RuntimeError(
                "tilemlp: ZeRO-3 has not gathered this MLP's weights. Patch the model before its "
                "first step, and call it as a whole, through the engine."
            )
        # From the next pass on DeepSpeed fetches it for the owner; this one needs it done by hand.
        register_external_parameter(owner, param)
        if status == "NOT_AVAILABLE":
            param.all_gather()


def release_zero3(module: nn.Module) -> None:
    """Undoes `hold_zero3`, so that each layer gathers for itself again."""
    for param in zero3_among(module.parameters()):
        _external(module).pop(id(param), None)


def without_zero3_hooks(
    held: Sequence[Any], module: nn.Module | None, on_other_weights: Callable[[], None]
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A context that hides calls of layers from ZeRO-3, so that ranks may differ in their tiles.

    A layer with weights that are not `held` would need its hooks, and calls `on_other_weights`.
    """
    if "deepspeed" not in sys.modules:
        return contextlib.nullcontext
    roots = [root for root in (module, _running_zero3_module(held)) if root is not None]
    held_ids = set(map(id, held))
    stand_ins = []
    for part in {part for root in roots for part in root.modules()}:
        is_leaf = getattr(part, "_z3_leaf", False)
        is_held = all(id(one) in held_ids for one in zero3_among(part.parameters(is_leaf)))
        hook = (lambda *_: None) if is_held else (lambda *_: on_other_weights())
        stand_ins += [(table, key, hook) for table, key in _zero3_hooks(part)]

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        present = [(table, key, table[key], new) for table, key, new in stand_ins if key in table]
        for table, key, _, new in present:
            table[key] = new
        try:
            yield
        finally:
            for table, key, hook, _ in present:
                table[key] = hook

    return context
