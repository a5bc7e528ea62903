"""A weight's rows as E4M3 bytes and scales, and back.

Both formats mark a NaN or an infinity in the scale, and send zeros for the elements under it.
"""

from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

_E4M3_MAX = 448.0
_E4M3_MAX_EXPONENT = 8
_E8M0_NAN = 0xFF
_BLOCK = 32


class Format(Protocol):
    def quantize(self, shard: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
        """This rank's bytes and the whole weight's scales. Shards are fp32, and of one shape."""

    def widen(self, codes: Tensor, scales: Tensor) -> Tensor:
        """All ranks' bytes as fp32."""


def _encode(values: Tensor, scales: Tensor) -> Tensor:
    # PyTorch's cast rounds to nearest even, but gives NaN where it should saturate.
    scaled = (values / scales).nan_to_num_(nan=0.0).clamp_(-_E4M3_MAX, _E4M3_MAX)
    return scaled.to(torch.float8_e4m3fn).view(torch.uint8)


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float().mul_(scales)


class PerTensor:
    """One fp32 scale, which takes the largest magnitude on any rank to 448."""

    def quantize(self, shard: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
        # A collective's maximum may drop a NaN, but not an infinity.
        largest = shard.abs().amax().nan_to_num(nan=torch.inf, posinf=torch.inf).view(1)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        # By a tensor: given a number, CUDA multiplies by its reciprocal, and the last bit differs.
        scale = largest / torch.full_like(largest, _E4M3_MAX)
        scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
        scale = scale.masked_fill(largest.isinf(), torch.nan)
        return _encode(shard, scale), scale

    def widen(self, codes: Tensor, scales: Tensor) -> Tensor:
        return _decode(codes, scales)


def _to_blocks(matrix: Tensor) -> Tensor:
    if missing := -matrix.shape[1] % _BLOCK:
        matrix = functional.pad(matrix, (0, missing))
    return matrix.unflatten(1, (-1, _BLOCK))


def _powers(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float().unsqueeze(-1)


class Microscaled:
    """OCP's MXFP8: an E8M0 scale for every 32 elements of a row, so no block spans two ranks."""

    def quantize(self, shard: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
        blocks = _to_blocks(shard)
        largest = blocks.abs().amax(-1)
        # E8M0 has fp32's bias, and fp32's exponent field is an exact floor(log2).
        exponents = ((largest.view(torch.int32) >> 23) - _E4M3_MAX_EXPONENT).clamp(min=0)
        exponents = exponents.masked_fill(~largest.isfinite(), _E8M0_NAN).to(torch.uint8)
        codes = _encode(blocks, _powers(exponents)).flatten(1)[:, : shard.shape[1]]

        # They cannot go with the bytes: from an uneven shard FSDP2 takes only the shard's shape.
        scales = exponents.new_empty(group.size() * len(exponents), exponents.shape[1])
        dist.all_gather_into_tensor(scales, exponents, group)
        return codes.contiguous(), scales

    def widen(self, codes: Tensor, scales: Tensor) -> Tensor:
        return _decode(_to_blocks(codes), _powers(scales)).flatten(1)[:, : codes.shape[1]]


FORMATS: dict[str, Format] = {"fp8": PerTensor(), "mxfp8": Microscaled()}
