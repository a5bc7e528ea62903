"""A whole weight in FP8, from the formats' definitions: NumPy, a table, and no FP8 type."""

import numpy as np
import torch

# E4M3's magnitudes by code: a bias of 7, subnormals, and no infinity. Code 127 is NaN.
MAGNITUDES = np.array(
    [c / 8 * 2.0**-6 if c < 8 else (1 + c % 8 / 8) * 2.0 ** (c // 8 - 7) for c in range(127)]
)


def nearest_codes(values):
    """Ties go to the even code, and what is too large to the last."""
    size = np.abs(values.astype(np.float64))
    above = np.searchsorted(MAGNITUDES, size).clip(1, 126)
    middle = (MAGNITUDES[above - 1] + MAGNITUDES[above]) / 2
    codes = above - ((size < middle) | ((size == middle) & (above % 2 == 1)))
    return (codes + 128 * np.signbit(values)).astype(np.uint8)


def under_scale(values, scale):
    codes = np.where(np.isnan(scale), np.uint8(0), nearest_codes(values / scale))
    return codes, MAGNITUDES[codes % 128] * np.where(codes < 128, scale, -scale)


def per_tensor(weight):
    largest = np.abs(weight).max()
    scale = max(largest / np.float32(448), 2.0**-126) if np.isfinite(largest) else np.nan
    return *under_scale(weight, np.float32(scale)), None


def microscaled(weight):
    parts = []
    for start in range(0, weight.shape[1], 32):
        blocks = weight[:, start : start + 32].astype(np.float64)
        largest = np.abs(blocks).max(1, keepdims=True)
        with np.errstate(divide="ignore"):
            power = np.maximum(np.floor(np.log2(largest)) - 8, -127)
        finite = np.isfinite(largest)
        stored = np.where(finite, power + 127, 255).astype(np.uint8)
        parts.append((*under_scale(blocks, np.where(finite, 2.0**power, np.nan)), stored))
    return [np.hstack(one) for one in zip(*parts, strict=True)]


def quantize(weight, format):
    """The element bytes, the fp32 values that they stand for, and MXFP8's scale bytes."""
    method = {"fp8": per_tensor, "mxfp8": microscaled}[format]
    codes, values, scales = method(weight.detach().float().numpy())
    scales = None if scales is None else torch.from_numpy(scales)
    return torch.from_numpy(codes), torch.from_numpy(values).float(), scales
