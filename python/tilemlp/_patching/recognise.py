"""Finds out what a module computes: from its children's sizes, then by running its forward."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilemlp._patching import standin
from tilemlp._patching.standin import StandIn, linear_sizes

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}

# A token of each size, so that a clamp shows and so does the bend of an activation.
_SCALES = (1e-3, 0.1, 0.5, 1.0, 3.0, 30.0, 1e3, 1e6)

# Leaves room for a forward that passes through fp32. The two GELUs differ by a hundred times this.
_TOLERANCE = 1e-6

NOT_AN_MLP = "its children are not the two or three linear layers of an MLP"

_LIMITERS = {"clamp", "clip", "min", "max", "minimum", "maximum", "where", "nan", "isinf", "isnan"}


@dataclass(frozen=True)
class Formula:
    linears: tuple[str, ...]  # children, in the order of a bundle's weights
    hidden: int
    layout: str
    activation: str
    gate_last: bool = False  # in a packed weight
    trailing: tuple[str, ...] = ()  # dropouts of the result, which run after the kernels
    inner: tuple[str, ...] = ()  # other dropouts: the formula holds while they do nothing

    def spec_activation(self) -> str:
        swapped = f"function(first, last) return {self.activation}(last) * first end"
        return swapped if self.gate_last else self.activation

    def evaluate(self, module: nn.Module, x: Tensor) -> Tensor:
        *projections, down = (module.get_submodule(name) for name in self.linears)
        parts = [projection(x) for projection in projections]
        if self.layout == "stacked":
            parts = parts[0].chunk(2, dim=-1)
        elif self.layout == "interleaved":
            parts = [parts[0][..., 0::2], parts[0][..., 1::2]]
        gate, *up = parts[::-1] if self.gate_last else parts
        value = ACTIVATIONS[self.activation](gate)
        return down(value * up[0] if up else value)


@dataclass(frozen=True)
class Finding:
    """What is known of a module."""

    token_wise: bool
    formula: Formula | None = None
    holds_in_training: bool = True
    reason: str = ""  # why it is not token-wise, or else why there is no formula


def formulas(module: nn.Module) -> Iterator[Formula]:
    """Every formula that the sizes of its linear children allow."""
    sizes = {name: size for name, child in module._modules.items() if (size := linear_sizes(child))}
    if len(sizes) not in (2, 3):
        return
    for names in itertools.permutations(sizes):
        units, hidden = sizes[names[-1]]
        first = {sizes[name] for name in names[:-1]}
        if first == {(hidden, units)}:
            layout = "separate" if len(names) == 3 else "ungated"
            yield from (Formula(names, hidden, layout, name) for name in ACTIVATIONS)
        elif first == {(hidden, 2 * units)} and len(names) == 2:
            for layout, gate_last in itertools.product(("stacked", "interleaved"), (False, True)):
                yield from (Formula(names, hidden, layout, n, gate_last) for n in ACTIVATIONS)


def _close(actual: Tensor, expected: Tensor) -> bool:
    """Token by token, since their sizes are far apart."""
    actual, expected = actual.flatten(0, -2), expected.flatten(0, -2)
    errors = (actual - expected).norm(dim=-1)
    return bool((errors <= _TOLERANCE * expected.norm(dim=-1)).all())


def _seeded(forward: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the random state that it leaves."""
    torch.default_generator.manual_seed(1)
    return forward(x.clone()), torch.get_rng_state()


def _why_not_token_wise(stand_in: StandIn, hidden: int, training: bool) -> str | None:
    stand_in.set_training(training)
    x = standin.noise(2, 3, hidden)
    state = stand_in.state()
    y, random_state = _seeded(stand_in.forward, x)
    if not isinstance(y, Tensor) or y.shape != x.shape:
        return "its forward does not return one tensor of its input's shape"
    if stand_in.state() != state:
        return "its forward stores something on the module, which tiles would overwrite"

    flat_y, flat_state = _seeded(stand_in.forward, x.view(1, 6, hidden))
    agrees = _close(flat_y, y) and flat_state.equal(random_state)
    if random_state.equal(_seeded(torch.clone, x)[1]):
        tiles = [stand_in.forward(tile.clone()) for tile in x.view(1, 6, hidden).split([1, 5], 1)]
        agrees = agrees and _close(torch.cat(tiles, dim=1), y)
    else:  # tiles would draw other numbers, so change some tokens and watch the rest
        x[:, 1] *= 3
        agrees = agrees and _close(_seeded(stand_in.forward, x)[0][:, ::2], y[:, ::2])
    return None if agrees else "a token's result depends on its position or on other tokens"


class _LimiterWatch(torch.overrides.TorchFunctionMode):
    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= getattr(func, "__name__", "").partition("_")[0] in _LIMITERS
        return func(*args, **kwargs or {})


def _limits_values(stand_in: StandIn, x: Tensor) -> bool:
    """Catches what no value would: a clamp at the type's own limit, or for fp16 alone."""
    with _LimiterWatch() as watch:
        stand_in.forward(x[:, :1].half())
    return watch.found


def _matches(stand_in: StandIn, formula: Formula, x: Tensor) -> bool:
    """In value and in gradient, which a detach or a custom backward would change."""
    direction = standin.noise(*x.shape)
    untouched = torch.get_rng_state()
    results = []
    for forward in (stand_in.forward, partial(formula.evaluate, stand_in.root)):
        with torch.enable_grad():
            source = x.clone().requires_grad_()
            y = forward(source.clone())
        if not y.requires_grad:
            return False
        results.append((y, *torch.autograd.grad(y, source, direction.to(y.dtype))))
    return untouched.equal(torch.get_rng_state()) and all(map(_close, *results))


def _place_dropouts(stand_in: StandIn, formula: Formula, x: Tensor, y: Tensor) -> Formula:
    trailing: list[str] = []
    inner: list[str] = []
    for name, part in stand_in.root.named_modules():
        if isinstance(part, standin.Dropout):
            part.marks = True
            is_last = not trailing and _close(stand_in.forward(x.clone()), part.mark(y))
            (trailing if is_last else inner).append(name)
            part.marks = False
    return replace(formula, trailing=tuple(trailing), inner=tuple(inner))


def _find_formula(stand_in: StandIn, candidates: list[Formula], hidden: int) -> Finding:
    if stand_in.other_tensors:
        return Finding(True, reason=f"it also holds {stand_in.other_tensors[0]}")
    scales = torch.as_tensor(_SCALES, dtype=torch.float64).repeat(max(1, 256 // hidden))
    x = standin.noise(1, len(scales), hidden) * scales[:, None]
    stand_in.set_training(False)
    y = stand_in.forward(x.clone())
    for formula in candidates:
        if _close(y, formula.evaluate(stand_in.root, x)) and _matches(stand_in, formula, x):
            if _limits_values(stand_in, x):
                return Finding(True, reason="its forward limits its values")
            stand_in.set_training(True)
            holds = _matches(stand_in, formula, x)
            formula = _place_dropouts(stand_in, formula, x, y)
            return Finding(True, formula, holds, "it computes something else in training")
    return Finding(True, reason="its forward matches none of the built-in formulas")


def _examine(stand_in: StandIn, hidden: int, candidates: list[Formula]) -> Finding:
    for training in (False, True):
        if problem := _why_not_token_wise(stand_in, hidden, training):
            return Finding(False, reason=problem)
    return _find_formula(stand_in, candidates, hidden)


def _examine_each_way(module: nn.Module, forward: Callable[..., Tensor]) -> Finding:
    """By their sizes, two layers fit either way round. The wrong way does not run."""
    by_hidden: dict[int, list[Formula]] = {}
    for formula in formulas(module):
        by_hidden.setdefault(formula.hidden, []).append(formula)
    problems = []
    for hidden, candidates in by_hidden.items():
        try:
            return _examine(StandIn(module, forward), hidden, candidates)
        except Exception as error:  # a stranger's forward may raise anything
            problem = f"{type(error).__name__}: {error}".splitlines()[0][:160]
            problems.append(f"its forward did not run on one tensor ({problem})")
    return Finding(False, reason=problems[0] if problems else NOT_AN_MLP)


def examine(module: nn.Module, forward: Callable[..., Tensor]) -> Finding:
    """Leaves no trace: not in the module, the random state or an enclosing checkpoint."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        return _examine_each_way(module, forward)
