"""8 layers of Llama-3-8B with LoRA on every linear layer: `python -m bench.lora_model`, on a GPU.

A step is forward and backward of two sequences under bf16 autocast, with checkpointing, and with
Liger's norm, rotary embedding and chunked loss. Its peak is what PyTorch allocates beyond the
weights. The exit status is 1 if tilemlp misses its goal against Liger's untiled MLP.
"""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from liger_kernel import transformers as liger
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig

from bench import adapters, rivals
from bench.model import VOCABULARY, mlps_like, patched
from bench.results import LIGER, LIGER_UNTILED, MIB
from bench.shapes import LLAMA_8B

OURS = "tilemlp"
SPEEDUP = 1.18
AGREEMENT = 0.02  # of the loss, and of the gradients' norm


@dataclass
class Step:
    ms: float
    peak: int
    loss: float
    grad_norm: float


def build_model() -> Any:
    config = LlamaConfig(
        **vars(rivals.config_of(LLAMA_8B)),
        vocab_size=VOCABULARY,
        num_hidden_layers=8,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    liger.apply_liger_kernel_to_llama(model=model, swiglu=False)
    adapters.add_adapters(model, "all-linear", adapters.RANK)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def step(model: Any, mlps: list[nn.Module], ids: Tensor) -> Step:
    for layer, mlp in zip(model.model.layers, mlps, strict=True):
        layer.mlp = mlp
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.cuda.synchronize()
    ms, peak = 1e3 * (time.perf_counter() - start), torch.cuda.max_memory_allocated() - before
    norms = [param.grad.norm() for param in model.parameters() if param.requires_grad]
    model.zero_grad()
    return Step(ms, peak, loss.item(), torch.stack(norms).norm().item())


def race(length: int, rounds: int, with_tiled: bool) -> bool:
    model = build_model()
    ids = torch.randint(VOCABULARY, [2, length], device="cuda")
    contenders = {
        LIGER_UNTILED: mlps_like(model, liger.LigerSwiGLUMLP),
        OURS: patched(mlps_like(model, type(model.model.layers[0].mlp))),
    }
    if with_tiled:
        contenders[LIGER] = mlps_like(model, liger.LigerTiledSwiGLUMLP)

    first = {name: step(model, mlps, ids) for name, mlps in contenders.items()}
    ours, theirs = first[OURS], first[LIGER_UNTILED]
    gaps = ours.loss / theirs.loss - 1, ours.grad_norm / theirs.grad_norm - 1
    if not all(abs(gap) <= AGREEMENT for gap in gaps):
        raise ArithmeticError(f"ours is {ours}, and Liger's {theirs}")
    turns: dict[str, list[Step]] = {name: [] for name in contenders}
    for index in range(rounds):  # in turns, since a card's speed drifts
        for name in sorted(contenders, reverse=bool(index % 2)):
            turns[name].append(step(model, contenders[name], ids))

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, 2 x {length} tokens")
    print("| MLP | step, ms | peak, MiB | loss | gradient norm |\n" + "|---" * 5 + "|")
    times = {name: statistics.median(one.ms for one in steps) for name, steps in turns.items()}
    for name, (*_, last) in turns.items():
        cells = f"{last.peak / MIB:.0f} | {last.loss:.4f} | {last.grad_norm:.4f}"
        print(f"| {name} | {times[name]:.0f} | {cells} |")
    speedup = times[LIGER_UNTILED] / times[OURS]
    verdict = "met" if speedup >= SPEEDUP else "MISSED"
    print(f"{verdict}: speed {speedup:.3f} >= {SPEEDUP} times {LIGER_UNTILED}", flush=True)
    return speedup >= SPEEDUP


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.lora_model", description=__doc__)
    parser.add_argument("--length", type=int, default=16384, help="tokens per sequence")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiled", action="store_true", help="also race Liger's tiled MLP")
    options = parser.parse_args()
    if options.rounds < 1 or options.length < 2:
        parser.error("--rounds must be 1 or more, and --length 2 or more")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    return int(not race(options.length, options.rounds, options.tiled))


if __name__ == "__main__":
    sys.exit(main())
