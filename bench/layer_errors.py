"""FP8's errors against float64 in a pretrained model's MLPs, on real activations and gradients.

A few tokens have outputs hundreds of times the usual, and decide y's error alone. So each layer
also shows its largest output, and the error of its median token.
"""

import argparse
import copy
import sys
from collections.abc import Sequence
from typing import Any

import tilemlp
from torch import Tensor, nn

from bench import pretrained
from bench.problem import Results, autograd_step, relative_errors
from bench.results import FP8_ERROR


def record_traffic(model: Any, mlps: Sequence[nn.Module], batch: Tensor) -> list[list[Tensor]]:
    """Each MLP's x and dy in one step of the unpatched model."""
    traffic: list[list[Tensor]] = [[] for _ in mlps]
    hooks = []
    for mlp, seen in zip(mlps, traffic, strict=True):

        def note(_: nn.Module, args: tuple[Tensor], y: Tensor, seen: list[Tensor] = seen) -> None:
            seen.append(args[0].detach().bfloat16())
            y.register_hook(lambda dy: seen.append(dy.bfloat16()))

        hooks.append(mlp.register_forward_hook(note))
    with pretrained.fast_products():
        pretrained.loss_of(model, batch).backward()
    for hook in hooks:
        hook.remove()
    model.zero_grad()
    return traffic


def median_token_errors(results: Results, exact: Results) -> dict[str, float]:
    """A sequence's last token has no gradient, and so no relative error."""
    return {
        f"{name}, median token": (
            ((results[name] - exact[name]).norm(dim=-1) / exact[name].norm(dim=-1))
            .nanmedian()
            .item()
        )
        for name in ("y", "dx")
    }


def measure(mlp: nn.Module, x: Tensor, dy: Tensor) -> tuple[float, dict[str, float]]:
    """The largest output, and the errors."""
    narrow = copy.deepcopy(mlp).bfloat16()
    wide = copy.deepcopy(narrow).double()
    exact = autograd_step(wide, wide, x.double(), dy.double())
    tilemlp.patch(narrow, compute="fp8")
    results = autograd_step(narrow, narrow, x, dy)
    errors = relative_errors(results, exact) | median_token_errors(results, exact)
    return exact["y"].abs().max().item(), errors


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.layer_errors", description=__doc__)
    pretrained.add_options(parser)
    parser.add_argument("--batch", type=int, default=4, help="sequences")
    options = parser.parse_args()
    model = pretrained.load_model(options.model).eval()
    names = tilemlp.patch(model, compute="fp8").generated
    tilemlp.unpatch(model)
    mlps = [model.get_submodule(name) for name in names]
    traffic = record_traffic(model, mlps, pretrained.load_sequences(options, options.batch))

    for index, (mlp, (x, dy)) in enumerate(zip(mlps, traffic, strict=True)):
        largest, errors = measure(mlp, x, dy)
        titles = [f"{name.replace('_proj', ''):>6}" for name in errors]
        if index == 0:
            print("layer largest y ", "  ".join(titles))
        cells = (f"{e:{len(t)}.4f}" for t, e in zip(titles, errors.values(), strict=True))
        within = all(error <= FP8_ERROR for error in errors.values())
        print(f"{index:5} {largest:9.0f} ", "  ".join(cells), "" if within else f"> {FP8_ERROR}")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"bench: {error}")
