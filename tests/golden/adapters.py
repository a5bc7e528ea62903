"""What adapters and NF4 weights add to the fixtures: LoRA as PEFT runs it, and bitsandbytes."""

import numpy as np
import torch
import torch.nn.functional as F
from bitsandbytes.functional import QuantState, dequantize_4bit, get_4bit_type
from streams import random_bits, random_values

WEIGHTS = ["gate", "up", "gate_up", "down"]
FACTORS = [f"{weight}_{side}" for weight in WEIGHTS for side in "ab"]

# As in tests/support/variant.c and adapters.c.
DROPOUTS = {
    "lora_stacked_fp16": {"gate_up": 0.25, "down": 0.5},
    "lora_fp8": {"gate": 0.125, "down": 0.25},
    "qlora_bf16": {"gate": 0.125, "down": 0.25},
    "qlora_odd_fp32": {"gate_up": 0.5, "down": 0.25},
}
FIRST_TOKEN = 2**32 - 100


def read_ranks(spec):
    adapter = dict(spec.get("adapter", {}))
    if not isinstance(adapter.get("rank"), int):
        return dict(adapter.get("rank", {}))
    names = adapter["on"].values() if "on" in adapter else ["gate", "up", "down"]
    return dict.fromkeys(names, adapter["rank"])


def split_mix(state):
    z = state + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def kept(seed, weight, rate, shape):
    tokens = np.arange(shape[0], dtype=np.uint64)[:, None] + np.uint64(FIRST_TOKEN)
    start = split_mix(np.array([seed], dtype=np.uint64))
    key = split_mix(start + tokens * np.uint64(4) + np.uint64(WEIGHTS.index(weight)))
    cols = np.arange(shape[1], dtype=np.uint32)
    h = key.astype(np.uint32) + cols // 2 * np.uint32(0x9E3779B9)
    h = (h ^ (h >> 16)) * np.uint32(0x21F0AAAD)
    h = (h ^ (h >> 15) ^ (key >> np.uint64(32)).astype(np.uint32)) * np.uint32(0x735A2D97)
    h ^= h >> 15
    return torch.from_numpy((h >> (cols % 2 * 16)) % 65536 >= round(65536 * rate))


def adapt(spec, tensors, weight, x, result, seed):
    """Without autocast, PEFT computes in the factors' type and rounds the sum."""
    if weight not in spec["ranks"]:
        return result
    a, b = tensors[f"{weight}_a"], tensors[f"{weight}_b"]
    rate = DROPOUTS.get(spec["name"], {}).get(weight, 0)
    dropped = x.to(a.dtype) * kept(2**64 - 1 - seed, weight, rate, x.shape) / (1 - rate)
    scale = 0.75 + 0.25 * WEIGHTS.index(weight)
    return (result + F.linear(F.linear(dropped, a), b) * scale).to(result.dtype)


def draw_nf4(shape, deviation, nested, stream, dtype):
    """As in tests/support/nf4.c, but widened by bitsandbytes."""

    def draw_bytes(count, part):
        bits = random_bits(stream + part * 100000, count)
        return torch.from_numpy((bits >> np.uint64(56)).astype(np.uint8))

    def draw_floats(count, part, mean, spread):
        return torch.tensor(mean + spread * random_values(stream + part * 100000, count)).float()

    count, size = shape[0] * shape[1], 1.9 * deviation
    blocks = -(-count // 64)
    scales = {"absmax": draw_floats(blocks, 1, size, size / 4)}
    if nested:
        outer = draw_floats(-(-blocks // 256), 2, size / 2, size / 8)
        code = draw_floats(256, 3, 0, 0.5)
        state2 = QuantState(outer, code=code, blocksize=256, dtype=torch.float32)
        scales = {"absmax": draw_bytes(blocks, 1), "offset": torch.tensor(size), "state2": state2}
    levels = get_4bit_type("nf4", device="cpu")
    flat = torch.Size([1, 64 * blocks])
    state = QuantState(
        shape=flat, code=levels, blocksize=64, quant_type="nf4", dtype=dtype, **scales
    )
    codes = draw_bytes(32 * blocks, 0)[:, None]
    return dequantize_4bit(codes, state).flatten()[:count].reshape(shape)
