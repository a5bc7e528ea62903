"""The tensor that FSDP2 gathers as FP8. In every other respect it is the tensor that it wraps."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from tilemlp._gathering.fp8 import FORMATS

_aten = torch.ops.aten

# What FSDP2, `Module.to`, `to_empty` and `deepcopy` make a weight or its shard with. Every other
# result is plain, and so are gradients and optimizer state.
_KEEPS_WRAPPER = {
    *(_aten.detach, _aten.clone, _aten.empty_like, _aten.new_zeros, _aten._to_copy),
    *(_aten._pin_memory, _aten.view, _aten.as_strided, _aten.slice, _aten.split),
    *(_aten.to, _aten.pin_memory, _aten.narrow, _aten.chunk),  # inference mode leaves these whole
}


class QuantizedGatherWeight(Tensor):
    master: Tensor
    format: str

    @staticmethod
    def __new__(cls: type, master: Tensor, format: str) -> "QuantizedGatherWeight":
        # A view of an ordinary tensor needs a version counter, also in inference mode.
        with torch.inference_mode(master.is_inference()):
            wrapper: Any = Tensor._make_wrapper_subclass(
                cls,
                master.shape,
                strides=master.stride(),
                storage_offset=master.storage_offset(),
                dtype=master.dtype,
                device=master.device,
            )
        wrapper.master, wrapper.format = master, format
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        plain_args, plain_kwargs = tree_map_only(cls, unwrapped, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if func.overloadpacket in _KEEPS_WRAPPER and isinstance(args[0], cls):
            return tree_map_only(Tensor, lambda tensor: cls(tensor, args[0].format), result)
        return result

    def __tensor_flatten__(self) -> tuple[list[str], str]:
        return ["master"], self.format

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], format: str, *_: Any) -> Tensor:
        return QuantizedGatherWeight(inner["master"], format)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # which alone would change the wrapper, and leave the values as they are
            value = QuantizedGatherWeight(unwrapped(value).detach(), self.format)
            super().__setattr__(name, value)
            name, value = "master", value.master
        super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedGatherWeight({self.master!r}, {self.format!r})"

    def fsdp_pre_all_gather(
        self,
        mesh: Any,
        outer_size: torch.Size,
        outer_stride: tuple[int, ...],
        module: nn.Module,
        mp_policy: Any,
    ) -> tuple[tuple[Tensor], tuple[Tensor, int]]:
        rows, columns = outer_size
        padding = -(-rows // mesh.size()) - self.shape[0]
        if self.shape[1] != columns or padding < 0:
            raise NotImplementedError(
                f"tilemlp: quantize_gather needs weights sharded by rows, as Shard(0), but this "
                f"rank holds {tuple(self.shape)} of {tuple(outer_size)}"
            )
        shard = self.master.float()
        if padding:
            shard = functional.pad(shard, (0, 0, 0, padding))
        codes, scales = FORMATS[self.format].quantize(shard, mesh.get_group())
        return (codes,), (scales, rows)

    def fsdp_post_all_gather(
        self,
        all_gather_outputs: tuple[Tensor],
        metadata: tuple[Tensor, int],
        param_dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]] | None:
        """The result is a plain tensor, so the generated kernels can take it."""
        (codes,), (scales, rows) = all_gather_outputs, metadata
        if not scales.is_cpu:  # FSDP2 made them on another stream, and is about to drop them
            scales.record_stream(torch.accelerator.current_stream(scales.device))
        values = FORMATS[self.format].widen(codes, scales)[:rows]
        if out is not None:
            out.data.copy_(values)  # autograd has saved `out`, and must not see it change
            return None
        # FSDP2 frees and regrows this storage, so it must hold the weight and no padding.
        weight = values.new_empty(values.shape, dtype=param_dtype).copy_(values)
        return weight, [weight]


def unwrapped(tensor: Tensor) -> Tensor:
    return tensor.master if isinstance(tensor, QuantizedGatherWeight) else tensor
