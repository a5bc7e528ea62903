"""What a call with adapters or NF4 weights takes besides the tensors that autograd sees."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilemlp import _capi as capi

NF4_BLOCK, NF4_NESTED_BLOCK = 64, 256


class Constants(NamedTuple):
    """Backward gets its forward's, whatever has become of the module since."""

    scales: Sequence[float] = ()  # of each weight's adapter
    dropouts: Sequence[float] = ()
    seed: Tensor | None = None  # on the device, so that drawing it waits for nothing

    # For each weight its absmax and, if that is bytes, the absmax, code and offset that widen it.
    nf4_scales: Sequence[Tensor] = ()

    def write(self, args: capi.Args, weights: Sequence[capi.Param]) -> None:
        if self.scales:
            adapter = capi.AdapterArgs()
            for weight, scale, rate in zip(weights, self.scales, self.dropouts, strict=True):
                adapter.scales[weight], adapter.dropouts[weight] = scale, rate
            adapter.seed_offset = None if self.seed is None else self.seed.data_ptr()
            args.adapter = ctypes.pointer(adapter)
        if self.nf4_scales:
            nf4, tensors = capi.Nf4Args(), iter(self.nf4_scales)
            for weight in weights:
                scales, absmax = nf4.scales[weight], next(tensors)
                scales.block, scales.absmax = NF4_BLOCK, absmax.data_ptr()
                if absmax.dtype == torch.uint8:
                    scales.nested_block = NF4_NESTED_BLOCK
                    pointers = [next(tensors).data_ptr() for _ in range(3)]
                    scales.nested_absmax, scales.nested_code, scales.offset = pointers
            args.nf4 = ctypes.pointer(nf4)


NONE = Constants()


def draw_seed(device: torch.device) -> Tensor:
    """From PyTorch's generator, which a checkpoint rewinds and a CUDA graph advances."""
    return torch.randint(2**62, (1,), dtype=torch.int64, device=device)
