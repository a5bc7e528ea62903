"""8 layers of Llama-3-8B with LoRA on every linear layer: `python -m bench.lora_model`, on a GPU.

A step is forward and backward of two sequences under bf16 autocast, with checkpointing, and with
Liger's norm, rotary embedding and chunked loss. Its peak is what PyTorch allocates beyond the
weights. The exit status is 1 if tilemlp misses its goal against Liger's untiled MLP.
"""

import argparse
import sys
from functools import partial
from typing import Any

import torch
from liger_kernel import transformers as liger
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig

from bench import adapters, rivals
from bench.model import VOCABULARY, mlps_like, patched
from bench.model_race import OURS, Step, parse_options, race, timed_step, verdict
from bench.results import LIGER, LIGER_UNTILED
from bench.shapes import LLAMA_8B

SPEEDUP = 1.18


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
    return timed_step(model, ids, autocast=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.lora_model", description=__doc__)
    parser.add_argument("--tiled", action="store_true", help="also race Liger's tiled MLP")
    options = parse_options(parser)
    model = build_model()
    ids = torch.randint(VOCABULARY, [2, options.length], device="cuda")
    contenders = {
        LIGER_UNTILED: mlps_like(model, liger.LigerSwiGLUMLP),
        OURS: patched(mlps_like(model, type(model.model.layers[0].mlp))),
    }
    if options.tiled:
        contenders[LIGER] = mlps_like(model, liger.LigerTiledSwiGLUMLP)
    steps = {name: partial(step, model, mlps, ids) for name, mlps in contenders.items()}
    speed, _ = race(steps, LIGER_UNTILED, options)
    return verdict(speed >= SPEEDUP, f"speed {speed:.3f} >= {SPEEDUP} times {LIGER_UNTILED}")


if __name__ == "__main__":
    sys.exit(main())
