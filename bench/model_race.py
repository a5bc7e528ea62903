"""Racing two or more versions of a whole model on the same batch."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from bench.results import MIB

OURS = "tilemlp"
AGREEMENT = 0.02  # of the loss, and of the gradients' norm


class Step(NamedTuple):
    ms: float
    peak: int  # beyond the weights
    loss: float
    grad_norm: float


def timed_step(model: Any, ids: Tensor, autocast: bool = False) -> Step:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.cuda.synchronize()
    ms, peak = 1e3 * (time.perf_counter() - start), torch.cuda.max_memory_allocated() - before
    grads = [param.grad for param in model.parameters() if param.requires_grad]
    norm = torch.stack([grad.norm(dtype=torch.float32) for grad in grads]).norm().item()
    model.zero_grad()
    return Step(ms, peak, loss.item(), norm)


def race(
    steps: Mapping[str, Callable[[], Step]], rival: str, options: argparse.Namespace
) -> tuple[float, float]:
    """Prints a table. Returns our speed and our peak, as multiples of the rival's."""
    first = {name: step() for name, step in steps.items()}
    ours, theirs = first[OURS], first[rival]
    gaps = ours.loss / theirs.loss - 1, ours.grad_norm / theirs.grad_norm - 1
    if not all(abs(gap) <= AGREEMENT for gap in gaps):
        raise ArithmeticError(f"ours is {ours}, and that of {rival} is {theirs}")
    turns: dict[str, list[Step]] = {name: [] for name in steps}
    for index in range(options.rounds):  # in turns, since a card's speed drifts
        for name in sorted(steps, reverse=bool(index % 2)):
            turns[name].append(steps[name]())

    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}, 2 x {options.length} tokens")
    print("| MLP | step, ms | peak, MiB | loss | gradient norm |\n" + "|---" * 5 + "|")
    times = {name: statistics.median(one.ms for one in taken) for name, taken in turns.items()}
    for name, (*_, last) in turns.items():
        cells = f"{last.peak / MIB:.0f} | {last.loss:.4f} | {last.grad_norm:.4f}"
        print(f"| {name} | {times[name]:.0f} | {cells} |")
    return times[rival] / times[OURS], turns[OURS][-1].peak / turns[rival][-1].peak


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--length", type=int, default=16384, help="tokens per sequence")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1 or options.length < 2:
        parser.error("--rounds must be 1 or more, and --length 2 or more")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    return options


def verdict(is_met: bool, ratios: str) -> int:
    """Prints it, and returns the exit status."""
    print(f"{'met' if is_met else 'MISSED'}: {ratios}", flush=True)
    return int(not is_met)
