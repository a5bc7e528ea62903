"""How long `patch` takes on Llama-3-70B with 2 layers and with 80: `python -m bench.patch_time`.

The models are on the meta device. The exit status is 1 if 80 take over twice as long as 2.
"""

import statistics
import sys
import time

import tilemlp
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

DEPTHS = (2, 80)
ROUNDS = 9
GOAL = 2.0


def build(layers: int) -> nn.Module:
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes))


def seconds_to_patch(model: nn.Module, layers: int) -> float:
    """Of this process's processor time, which other work on the machine does not lengthen."""
    start = time.process_time()
    report = tilemlp.patch(model)
    seconds = time.process_time() - start
    if len(report.generated) != layers:
        raise RuntimeError(f"not every layer is generated:\n{report}")
    tilemlp.unpatch(model)
    return seconds


def main() -> int:
    torch.set_num_threads(1)
    models = {layers: build(layers) for layers in DEPTHS}
    rounds = [[seconds_to_patch(models[n], n) for n in DEPTHS] for _ in range(1 + ROUNDS)][1:]
    shallow, deep = map(statistics.median, zip(*rounds, strict=True))
    print(f"{DEPTHS[0]} layers: {shallow:.3f} s; {DEPTHS[1]} layers: {deep:.3f} s")
    print(f"{deep / shallow:.2f} times as long; the goal is at most {GOAL:g}")
    return int(deep > GOAL * shallow)


if __name__ == "__main__":
    sys.exit(main())
