"""diffusers' FeedForward, checkpointed, patched and not: `python -m bench.feedforward`, on a GPU.

A step is forward and backward in bf16. Scratch is its peak of allocated bytes beyond the weights,
x, y, dy, dx and the weights' gradients. Both modules are first compared with the layer in fp32.
The exit status is 1 if the patched one is slower, or takes over a quarter of the scratch.
"""

import argparse
import copy
import statistics
import sys
import time

import tilemlp
import torch
from diffusers.models.attention import FeedForward
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

SHAPES = {"wan": (5120, 13824), "flux": (3072, 12288)}  # of Wan2.1-14B and FLUX.1
SCRATCH_GOAL = 0.25
REFERENCE_ROWS = 8192
MIB = 1 << 20


def step(module: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    """y, dx and the weights' gradients."""
    y = checkpoint(module, x, use_reentrant=False)
    return [y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], dy)]


def exact(module: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    wide = copy.deepcopy(module).float()
    ys, dxs = [], []
    for rows, dy_rows in zip(x.split(REFERENCE_ROWS, 1), dy.split(REFERENCE_ROWS, 1), strict=True):
        source = rows.detach().float().requires_grad_()
        y = wide(source)
        y.backward(dy_rows.float())
        ys.append(y.detach())
        dxs.append(source.grad)
    grads = [param.grad for param in wide.parameters() if param.grad is not None]
    return [torch.cat(ys, 1), torch.cat(dxs, 1), *grads]


def errors(results: list[Tensor], expected: list[Tensor]) -> list[float]:
    pairs = zip(results, expected, strict=True)
    return [float((actual - right).norm() / right.norm()) for actual, right in pairs]


def scratch(module: nn.Module, x: Tensor, dy: Tensor) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = step(module, x, dy)
    return torch.cuda.max_memory_allocated() - before - sum(one.nbytes for one in results)


def milliseconds(module: nn.Module, x: Tensor, dy: Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step(module, x, dy)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def race(shape: str, tokens: int, rounds: int) -> bool:
    hidden, units = SHAPES[shape]
    torch.manual_seed(0)
    with torch.device("cuda"):
        plain = FeedForward(hidden, inner_dim=units, activation_fn="gelu-approximate").bfloat16()
        x, dy = (torch.randn(1, tokens, hidden, dtype=torch.bfloat16) for _ in range(2))
    x.requires_grad_()
    patched = copy.deepcopy(plain)
    report = tilemlp.patch(patched)
    modules = {"unpatched": plain, "patched": patched}

    expected = exact(plain, x, dy)
    theirs, ours = (errors(step(module, x, dy), expected) for module in modules.values())
    del expected
    if not all(error <= 1.5 * limit for error, limit in zip(ours, theirs, strict=True)):
        raise ArithmeticError(f"the patched errors are {ours}, and the unpatched {theirs}")

    sizes = {name: scratch(module, x, dy) for name, module in modules.items()}
    turns: dict[str, list[float]] = {name: [] for name in modules}
    for index in range(rounds):  # in turns, since a card's speed drifts
        for name in sorted(modules, reverse=bool(index % 2)):
            turns[name].append(milliseconds(modules[name], x, dy))
    times = {name: statistics.median(values) for name, values in turns.items()}

    print(f"{shape}: {hidden} x {units}, {tokens} tokens, on {torch.cuda.get_device_name()}")
    for name, worst in zip(modules, (max(theirs), max(ours)), strict=True):
        print(f"  {name:<9} {times[name]:7.1f} ms {sizes[name] / MIB:7.0f} MiB  error {worst:.1e}")
    slowdown, share = (one["patched"] / one["unpatched"] for one in (times, sizes))
    print(f"  {slowdown:.3f} of the time, in {share:.3f} of the scratch\n{report}", flush=True)
    return slowdown <= 1 and share <= SCRATCH_GOAL


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", type=int, default=65536)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    met = [race(shape, options.tokens, options.rounds) for shape in options.shapes]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
