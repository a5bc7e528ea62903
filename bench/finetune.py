"""Fine-tunes a pretrained model in bf16 and with FP8 MLPs, and compares the losses.

Both runs have the same data in the same order, fp32 master weights and AdamW. The bf16 run is plain
PyTorch. Each run is saved, so the two may be made by separate commands.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import tilemlp
import torch
from torch import Tensor

from bench import bundles, pretrained

COMPUTES = ("bf16", "fp8")
LOSS_GAP = 0.01
LAST_STEPS = 50
SETTINGS = ("model", "text", "length", "batch", "steps", "learning_rate", "held_out")

Losses = dict[str, float]


@torch.no_grad()
def held_out_losses(model: Any, sequences: Tensor, compute: str) -> tuple[float, float]:
    """As the run computes, and unpatched."""

    def mean_loss() -> float:
        batches = sequences.split(8)
        total = sum(len(batch) * pretrained.loss_of(model, batch).item() for batch in batches)
        return total / len(sequences)

    model.eval()
    tilemlp.unpatch(model)
    unpatched = mean_loss()
    if compute == "bf16":
        return unpatched, unpatched
    tilemlp.patch(model, compute=compute)
    return mean_loss(), unpatched


def train(model: Any, batches: tuple[Tensor, ...], learning_rate: float) -> list[float]:
    from transformers import get_linear_schedule_with_warmup

    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    losses = []
    model.train()
    for step, batch in enumerate(batches, 1):
        loss = pretrained.loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        if step % 10 == 0:
            print(f"  step {step}: {statistics.mean(losses[-10:]):.4f}", flush=True)
    return losses


def run(options: argparse.Namespace, compute: str) -> Losses:
    count = options.held_out + options.steps * options.batch
    sequences = pretrained.load_sequences(options, count)
    held_out, batches = sequences[: options.held_out], sequences[options.held_out :]
    model = pretrained.load_model(options.model)
    before = held_out_losses(model, held_out, compute)
    print(f"{compute}: held out {before[0]:.4f}, unpatched {before[1]:.4f}", flush=True)
    report = tilemlp.patch(model, compute=compute) if compute == "fp8" else None
    losses = train(model, batches.split(options.batch), options.learning_rate)
    if report:
        print(report)
    after = held_out_losses(model, held_out, compute)
    return {
        "held out, before": before[0],
        "held out, before, unpatched": before[1],
        f"training, last {LAST_STEPS} steps": statistics.mean(losses[-LAST_STEPS:]),
        "held out, after": after[0],
        "held out, after, unpatched": after[1],
    }


def compare(bf16: Losses, fp8: Losses) -> bool:
    """Whether every loss at the end of the FP8 run is near enough to bf16's."""
    print(f"{'':30}   bf16    FP8     gap")
    gaps = {name: fp8[name] / loss - 1 for name, loss in bf16.items()}
    for name, gap in gaps.items():
        print(f"{name:30} {bf16[name]:.4f} {fp8[name]:.4f} {gap:+7.2%}")
    met = all(abs(gap) <= LOSS_GAP for name, gap in gaps.items() if "before" not in name)
    print(f"{'met' if met else 'MISSED'}: FP8 ends within {LOSS_GAP:.0%} of bf16")
    return met


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m bench.finetune", description=__doc__)
    pretrained.add_options(parser)
    add = parser.add_argument
    add("--compute", nargs="*", choices=COMPUTES, default=COMPUTES, help="the runs to make now")
    add("--steps", type=int, default=200)
    add("--batch", type=int, default=1, help="sequences per step")
    add("--held-out", type=int, default=64, help="sequences that are never trained on")
    add("--learning-rate", type=float, default=1e-4, help="the peak of a linear rise and fall")
    add("--out", type=Path, default=bundles.FOLDER, help="the folder for the runs' losses")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.held_out, options.length - 1) < 1:
        parser.error("--steps, --batch and --held-out must be 1 or more, and --length 2 or more")

    settings = {name: str(getattr(options, name)) for name in SETTINGS}
    paths = {compute: options.out / f"finetune-{compute}.json" for compute in COMPUTES}
    options.out.mkdir(parents=True, exist_ok=True)
    for compute in options.compute:
        with pretrained.fast_products():
            losses = run(options, compute)
        paths[compute].write_text(json.dumps({"settings": settings, "losses": losses}, indent=1))

    runs = [json.loads(path.read_text()) for path in paths.values() if path.exists()]
    alike = [one["losses"] for one in runs if one["settings"] == settings]
    if len(alike) == len(COMPUTES):
        return compare(*alike)
    print(f"nothing compared: {options.out} does not have both runs with these settings")
    return bool(options.compute)


if __name__ == "__main__":
    try:
        sys.exit(not main())
    except (ValueError, OSError) as error:
        sys.exit(f"bench: {error}")
