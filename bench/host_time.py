"""The host's time for a short call, patched and unpatched: `python -m bench.host_time`.

The MLP is so small that its products take almost no time, on a GPU if there is one. The exit
status is 1 if decoding a token takes over 1.2 times as long patched.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import tilemlp
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

HIDDEN, UNITS = 64, 160
CALLS, ROUNDS = 50, 41
DECODING_GOAL = 1.2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Work = Callable[[nn.Module], object]


def twins(has_adapters: bool, keep: str | None = None) -> tuple[nn.Module, nn.Module]:
    plain = tilemlp.MLP(HIDDEN, UNITS, device=DEVICE)
    tilemlp.unpatch(plain)
    if has_adapters:
        inject_adapter_in_model(LoraConfig(r=8, target_modules=r".*_proj"), plain)
    patched = copy.deepcopy(plain)
    tilemlp.patch(patched, keep=keep)
    return patched, plain


def forward_only(x: Tensor, module: nn.Module) -> None:
    with torch.no_grad():
        module(x)


def step(x: Tensor, dy: Tensor, module: nn.Module) -> None:
    torch.autograd.grad(module(x), [x, *(p for p in module.parameters() if p.requires_grad)], dy)


def microseconds(work: Work, module: nn.Module) -> float:
    """A GPU's backward runs on another thread. On the CPU, other processes must not count."""
    clock = time.perf_counter if DEVICE == "cuda" else time.process_time
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    start = clock()
    for _ in range(CALLS):
        work(module)
    return (clock() - start) / CALLS * 1e6


def compare(title: str, work: Work, modules: tuple[nn.Module, nn.Module]) -> float:
    rounds = [[microseconds(work, one) for one in modules] for _ in range(1 + ROUNDS)][1:]
    patched, plain = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    print(f"{title:<36}{patched:10.0f}{plain:12.0f}{ratio:8.2f}", flush=True)
    return ratio


def main() -> int:
    torch.set_num_threads(1)
    token = torch.randn(1, 1, HIDDEN, device=DEVICE)
    few = torch.randn(1, 4, HIDDEN, device=DEVICE, requires_grad=True)
    training = partial(step, few, torch.randn_like(few))
    print(f"{f'microseconds, on {DEVICE}':<36}{'patched':>10}{'unpatched':>12}{'ratio':>8}")
    decoding = []
    for has_adapters in (False, True):
        modules, suffix = twins(has_adapters), ", with LoRA" * has_adapters
        decoding.append(compare(f"decoding a token{suffix}", partial(forward_only, token), modules))
        compare(f"forward of 4 tokens{suffix}", partial(forward_only, few), modules)
        compare(f"step of 4 tokens{suffix}", training, modules)
        compare(f"step, keeping all{suffix}", training, twins(has_adapters, "all"))
    return int(max(decoding) > DECODING_GOAL)


if __name__ == "__main__":
    sys.exit(main())
