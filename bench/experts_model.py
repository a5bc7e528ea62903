"""Four layers of Qwen3-30B-A3B, patched and not: `python -m bench.experts_model`, on a GPU.

A step is forward and backward of two sequences in bf16, checkpointed, with random weights. Both
contenders have Liger's norm, rotary embedding and loss. The peak leaves out the weights and their
gradients. The exit status is 1 if a goal is missed.
"""

import argparse
import sys
from functools import partial
from typing import Any

import tilemlp
import torch
import transformers
from liger_kernel import transformers as liger
from torch import Tensor

from bench.model_race import OURS, Step, parse_options, race, timed_step, verdict
from bench.shapes import QWEN3_MOE

LAYERS, VOCABULARY = 4, 151936
SPEEDUP, PEAK_SHARE = 1.28, 0.6
UNPATCHED = "unpatched"


def build_model() -> Any:
    config = transformers.Qwen3MoeConfig(
        hidden_size=QWEN3_MOE.hidden,
        moe_intermediate_size=QWEN3_MOE.intermediate,
        num_experts=QWEN3_MOE.count,
        num_experts_per_tok=QWEN3_MOE.top_k,
        norm_topk_prob=True,
        vocab_size=VOCABULARY,
        num_hidden_layers=LAYERS,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
    liger.apply_liger_kernel_to_qwen3_moe(model=model, swiglu=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def step(model: Any, name: str, ids: Tensor) -> Step:
    tilemlp.unpatch(model)
    report = tilemlp.patch(model) if name == OURS else None
    taken = timed_step(model, ids)
    if report and sum(calls["generated"] > 0 for calls in report.calls.values()) != LAYERS:
        raise RuntimeError(f"not every layer ran on the generated path: {report}")
    return taken._replace(peak=taken.peak - sum(param.nbytes for param in model.parameters()))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.experts_model", description=__doc__)
    options = parse_options(parser)
    model = build_model()
    ids = torch.randint(VOCABULARY, [2, options.length], device="cuda")
    steps = {name: partial(step, model, name, ids) for name in (UNPATCHED, OURS)}
    speed, share = race(steps, UNPATCHED, options)
    ratios = f"speed {speed:.3f} >= {SPEEDUP}, peak {share:.3f} <= {PEAK_SHARE}"
    return verdict(speed >= SPEEDUP and share <= PEAK_SHARE, ratios)


if __name__ == "__main__":
    sys.exit(main())
