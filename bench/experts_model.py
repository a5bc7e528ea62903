"""Four layers of Qwen3-30B-A3B, patched and not: `python -m bench.experts_model`, on a GPU.

A step is forward and backward of two sequences in bf16, checkpointed, with random weights. Both
contenders have Liger's norm, rotary embedding and loss. The peak leaves out the weights and their
gradients. The exit status is 1 if a goal is missed.
"""

import argparse
import statistics
import sys
import time
from typing import Any, NamedTuple

import tilemlp
import torch
import transformers
from liger_kernel import transformers as liger
from torch import Tensor

from bench.results import MIB
from bench.shapes import QWEN3_MOE

LAYERS, VOCABULARY = 4, 151936
SPEEDUP, PEAK_SHARE = 1.28, 0.6
AGREEMENT = 0.02  # of the loss and of the gradients' norm; rounding flips some routings

UNPATCHED, OURS = "unpatched", "tilemlp"


class Step(NamedTuple):
    ms: float
    peak: int
    loss: float
    grad_norm: float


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
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.cuda.synchronize()
    ms = 1e3 * (time.perf_counter() - start)
    grads = [param.grad for param in model.parameters()]
    peak = torch.cuda.max_memory_allocated() - before - sum(grad.nbytes for grad in grads)
    norm = torch.stack([grad.norm(dtype=torch.float32) for grad in grads]).norm().item()
    model.zero_grad()
    if report and sum(calls["generated"] > 0 for calls in report.calls.values()) != LAYERS:
        raise RuntimeError(f"not every layer ran on the generated path: {report}")
    return Step(ms, peak, loss.item(), norm)


def race(length: int, rounds: int) -> bool:
    model = build_model()
    ids = torch.randint(VOCABULARY, [2, length], device="cuda")
    theirs, ours = (step(model, name, ids) for name in (UNPATCHED, OURS))
    gaps = ours.loss / theirs.loss - 1, ours.grad_norm / theirs.grad_norm - 1
    if not all(abs(gap) <= AGREEMENT for gap in gaps):
        raise ArithmeticError(f"ours is {ours}, and unpatched {theirs}")
    turns: dict[str, list[Step]] = {UNPATCHED: [], OURS: []}
    for index in range(rounds):  # in turns, since a card's speed drifts
        for name in sorted(turns, reverse=bool(index % 2)):
            turns[name].append(step(model, name, ids))

    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}, 2 x {length} tokens")
    print("| experts | step, ms | peak, MiB | loss | gradient norm |\n" + "|---" * 5 + "|")
    times = {name: statistics.median(one.ms for one in steps) for name, steps in turns.items()}
    for name, (*_, last) in turns.items():
        cells = f"{last.peak / MIB:.0f} | {last.loss:.4f} | {last.grad_norm:.4f}"
        print(f"| {name} | {times[name]:.0f} | {cells} |")
    speedup = times[UNPATCHED] / times[OURS]
    share = turns[OURS][-1].peak / turns[UNPATCHED][-1].peak
    is_met = speedup >= SPEEDUP and share <= PEAK_SHARE
    ratios = f"speed {speedup:.3f} >= {SPEEDUP}, peak {share:.3f} <= {PEAK_SHARE}"
    print(f"{'met' if is_met else 'MISSED'}: {ratios}", flush=True)
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.experts_model", description=__doc__)
    parser.add_argument("--length", type=int, default=16384, help="tokens per sequence")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1 or options.length < 2:
        parser.error("--rounds must be 1 or more, and --length 2 or more")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    return int(not race(options.length, options.rounds))


if __name__ == "__main__":
    sys.exit(main())
