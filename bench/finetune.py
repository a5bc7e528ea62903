"""Fine-tunes a pretrained model unpatched and patched, and compares the losses.

Both runs have the same data in the same order, bf16 autocast and AdamW. The "bf16" run is plain
PyTorch, "patched" is the same after `patch`, and "fp8" has FP8 MLPs. They train fp32 master
weights or, with `--lora`, fp32 adapters on bf16 weights. Each run is saved, so the two may be made
by separate commands.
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

COMPUTES = {"bf16": None, "fp8": "fp8", "patched": "dtype"}  # each run's option for `patch`
LOSS_GAPS = {"fp8": 0.01, "patched": 0.005}
LAST_STEPS = 50
SETTINGS = ("model", "text", "length", "batch", "steps", "learning_rate", "held_out", "lora")

Losses = dict[str, float]


@torch.no_grad()
def held_out_losses(model: Any, sequences: Tensor, compute: str | None) -> tuple[float, float]:
    """As the run computes, and unpatched. `compute` is None for the unpatched run."""

    def mean_loss() -> float:
        batches = sequences.split(8)
        total = sum(len(batch) * pretrained.loss_of(model, batch).item() for batch in batches)
        return total / len(sequences)

    model.eval()
    tilemlp.unpatch(model)
    unpatched = mean_loss()
    if compute is None:
        return unpatched, unpatched
    tilemlp.patch(model, compute=compute)
    return mean_loss(), unpatched


def train(model: Any, batches: tuple[Tensor, ...], learning_rate: float) -> list[float]:
    from transformers import get_linear_schedule_with_warmup

    torch.manual_seed(0)
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, learning_rate, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    losses = []
    model.train()
    for step, batch in enumerate(batches, 1):
        loss = pretrained.loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        if step % 10 == 0:
            print(f"  step {step}: {statistics.mean(losses[-10:]):.4f}", flush=True)
    return losses


def with_adapters(model: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    for param in model.parameters():  # and not the buffers: rotary frequencies need fp32
        param.data = param.data.bfloat16()
    return get_peft_model(model, config)


def run(options: argparse.Namespace, name: str) -> Losses:
    compute = COMPUTES[name]
    count = options.held_out + options.steps * options.batch
    sequences = pretrained.load_sequences(options, count)
    held_out, batches = sequences[: options.held_out], sequences[options.held_out :]
    model = pretrained.load_model(options.model)
    if options.lora:
        model = with_adapters(model, options.lora)
    before = held_out_losses(model, held_out, compute)
    print(f"{name}: held out {before[0]:.4f}, unpatched {before[1]:.4f}", flush=True)
    report = tilemlp.patch(model, compute=compute) if compute else None
    losses = train(model, batches.split(options.batch), options.learning_rate)
    if report:
        print(report)
        if not report.calls or not all(calls["generated"] for calls in report.calls.values()):
            raise ValueError("not every MLP took the generated path")
    after = held_out_losses(model, held_out, compute)
    return {
        "held out, before": before[0],
        "held out, before, unpatched": before[1],
        f"training, last {LAST_STEPS} steps": statistics.mean(losses[-LAST_STEPS:]),
        "held out, after": after[0],
        "held out, after, unpatched": after[1],
    }


def compare(title: str, unpatched: Losses, patched: Losses) -> bool:
    """Whether every loss at the end of the patched run is near enough to the other's."""
    limit = LOSS_GAPS[title]
    print(f"{'':30}      bf16 {title:>7}     gap")
    gaps = {name: patched[name] / loss - 1 for name, loss in unpatched.items()}
    for name, gap in gaps.items():
        print(f"{name:30} {unpatched[name]:9.4f} {patched[name]:7.4f} {gap:+7.2%}")
    met = all(abs(gap) <= limit for name, gap in gaps.items() if "before" not in name)
    print(f"{'met' if met else 'MISSED'}: {title} ends within {limit:.1%} of plain bf16")
    return met


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m bench.finetune", description=__doc__)
    pretrained.add_options(parser)
    add = parser.add_argument
    add(
        "--compute",
        nargs="*",
        choices=COMPUTES,
        help="the runs to make now (default: bf16, and fp8 or with --lora patched)",
    )
    add("--lora", type=int, metavar="RANK", help="train an adapter on each linear layer")
    add("--steps", type=int, default=200)
    add("--batch", type=int, default=1, help="sequences per step")
    add("--held-out", type=int, default=64, help="sequences that are never trained on")
    add("--learning-rate", type=float, default=1e-4, help="the peak of a linear rise and fall")
    add("--out", type=Path, default=bundles.FOLDER, help="the folder for the runs' losses")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.held_out, options.length - 1) < 1:
        parser.error("--steps, --batch and --held-out must be 1 or more, and --length 2 or more")

    if options.compute is None:
        options.compute = ["bf16", "patched" if options.lora else "fp8"]

    settings = {name: str(getattr(options, name)) for name in SETTINGS}
    paths = {compute: options.out / f"finetune-{compute}.json" for compute in COMPUTES}
    options.out.mkdir(parents=True, exist_ok=True)
    for compute in options.compute:
        with pretrained.fast_products():
            losses = run(options, compute)
        paths[compute].write_text(json.dumps({"settings": settings, "losses": losses}, indent=1))

    runs = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    alike = {name: one["losses"] for name, one in runs.items() if one["settings"] == settings}
    if (plain := alike.pop("bf16", None)) and alike:
        met = [compare(name, plain, losses) for name, losses in alike.items()]
        return all(met)
    print(f"nothing compared: {options.out} does not have both runs with these settings")
    return bool(options.compute)


if __name__ == "__main__":
    try:
        sys.exit(not main())
    except (ValueError, OSError) as error:
        sys.exit(f"bench: {error}")
