"""What DeepSpeed and FSDP need of a block that reads its children's weights, or runs them often.

Neither is imported here: a wrapper that was never imported has wrapped nothing.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

FLAT_PARAMETER = "_flat_param"  # FSDP1's storage behind the weights, which no forward reads

_FSDP_MODULES = ("FSDPModule", "FullyShardedDataParallel")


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


def is_zero3_hook(hook: object) -> bool:
    """These only gather and release, which `hold_zero3` sees to."""
    origin = getattr(hook, "__module__", None) or ""
    return origin in ("deepspeed.runtime.zero.parameter_offload", "deepspeed.utils.nvtx")


def zero3_among(params: Iterable[Tensor]) -> list[Any]:
    if "deepspeed" not in sys.modules:
        return []
    return [param for param in params if hasattr(param, "ds_id")]


def hold_zero3(params: Sequence[Any]) -> None:
    """Has the running module keep partitioned `params` gathered, through each of its passes."""
    from deepspeed.runtime.zero import parameter_offload, partition_parameters

    status = partition_parameters.ZeroParamStatus
    running = parameter_offload.FWD_MODULE_STACK
    replaying = torch._C._current_graph_task_id() != -1
    for param in params:
        in_leaf = getattr(param, "ds_z3_leaf_module", None) is not None
        if param.ds_status == status.AVAILABLE and (replaying or in_leaf or not running):
            continue
        if param.ds_status == status.INFLIGHT or not running:
            raise RuntimeError(
                "tilemlp: ZeRO-3 has not gathered this MLP's weights. Patch the model before its "
                "first step, and call it as a whole, through the engine."
            )
        # From the next pass on DeepSpeed fetches it for the owner; this one needs it done by hand.
        owner = running[-1]
        partition_parameters.register_external_parameter(owner, param)
        param.ds_active_sub_modules.add(owner.ds_id)
        if param.ds_status == status.NOT_AVAILABLE:
            param.all_gather()


def agreed_count(count: int, params: Sequence[Any], device: torch.device) -> int:
    """The most tiles that any rank needs. ZeRO-3 prefetches by counting its modules' calls."""
    for group in dict.fromkeys(param.ds_process_group for param in params):
        most = torch.tensor([count], device=device)
        dist.all_reduce(most, dist.ReduceOp.MAX, group)
        count = int(most.item())
    return count
