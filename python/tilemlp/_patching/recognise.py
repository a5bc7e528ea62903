"""Finds out what a module computes: from its layers' sizes, then by running its forward."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tilemlp._patching import liger, structure
from tilemlp._patching.formula import Formula, Traced
from tilemlp._patching.likeness import Memo
from tilemlp._patching.premises import Path, Premises
from tilemlp._patching.standin import StandIn
from tilemlp._patching.structure import Structure
from tilemlp._paths import state
from tilemlp._paths.draws import DRAWS, Draws
from tilemlp._tracing import probes
from tilemlp._tracing.expression import Untraceable
from tilemlp._tracing.probes import close

__all__ = ["NOT_AN_MLP", "Finding", "Formula", "examine", "without_residual"]

NOT_AN_MLP = "it does not hold the two or three linear layers of an MLP"


@dataclass(frozen=True)
class Finding:
    """What is known of a module."""

    token_wise: bool
    formula: Formula | None = None
    holds_in_training: bool = True
    reason: str = ""  # why it is not token-wise, or else why there is no formula
    written: frozenset[Path] = frozenset()  # what its forward changes, such as a count of calls
    adds_residual: bool = False  # its second argument; the rest is known of the first alone


def _seeded(forward: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the random state that it leaves."""
    torch.default_generator.manual_seed(1)
    return forward(x.clone()), torch.get_rng_state()


def _why_not_token_wise(stand_in: StandIn, shape: Structure, training: bool) -> str | None:
    stand_in.set_training(training)
    x = probes.noise(2, 3, shape.hidden)
    before = stand_in.state()
    y, random_state = _seeded(stand_in.forward, x)
    if not isinstance(y, Tensor) or y.shape != (2, 3, shape.outputs):
        return "its forward does not return one tensor with a row for each token"
    if stand_in.state() != before:
        return "its forward stores something on the module, which tiles would overwrite"

    flat = x.view(1, 6, shape.hidden)
    flat_y, flat_state = _seeded(stand_in.forward, flat)
    agrees = close(flat_y, y.reshape(1, 6, -1)) and flat_state.equal(random_state)
    if random_state.equal(_seeded(torch.clone, x)[1]):
        tiles = [stand_in.forward(tile.clone()) for tile in flat.split([1, 5], 1)]
        agrees = agrees and close(torch.cat(tiles, dim=1), flat_y)
    else:  # tiles would draw other numbers, so change some tokens and watch the rest
        x[:, 1] *= 3
        agrees = agrees and close(_seeded(stand_in.forward, x)[0][:, ::2], y[:, ::2])
    return None if agrees else "a token's result depends on its position or on other tokens"


def _find_formula(stand_in: StandIn, shapes: list[Structure]) -> Finding:
    if others := stand_in.other_tensors():
        return Finding(True, reason=f"it also holds {others[0]}")
    if shapes[0].outputs != shapes[0].hidden:
        return Finding(True, reason="its output is not as wide as its input")
    problems = []
    for shape in shapes:
        for layout in shape.layouts:
            try:
                traced = Traced(stand_in, shape, layout)
            except Untraceable as problem:
                problems.append(str(problem))
            except Exception as error:  # it ran in float64, but a narrower type is another matter
                problems.append(f"its forward could not be traced ({probes.describe(error)})")
            else:
                holds = traced.holds(training=True)
                reason = "it computes something else in training"
                return Finding(True, traced.formula, holds, reason)
    return Finding(True, reason=problems[0])


def _examine(stand_in: StandIn, shapes: list[Structure]) -> Finding:
    for training in (False, True):
        if problem := _why_not_token_wise(stand_in, shapes[0], training):
            return Finding(False, reason=problem)
    return _find_formula(stand_in, shapes)


def _examine_each_way(stand_in: StandIn, shapes: list[Structure]) -> Finding:
    """By their sizes, two layers fit either way round. The wrong way does not run."""
    problems = []
    for hidden in dict.fromkeys(shape.hidden for shape in shapes):
        try:
            return _examine(stand_in, [shape for shape in shapes if shape.hidden == hidden])
        except Exception as error:  # a stranger's forward may raise anything
            problems.append(f"its forward did not run on one tensor ({probes.describe(error)})")
    return Finding(False, reason=problems[0])


def _takes_residual(forward: Callable[..., Any]) -> bool:
    """As Bloom's and MPT's do."""
    if not inspect.isfunction(forward):
        return False
    parameters = list(inspect.signature(forward).parameters.values())[2:]
    return [(one.name, one.default) for one in parameters] == [
        ("residual", inspect.Parameter.empty)
    ]


def without_residual(forward: Callable[..., Any], module: nn.Module, x: Tensor) -> Any:
    return forward(module, x, torch.zeros_like(x))


def _with_residual(stand_in: StandIn, forward: Callable[..., Any], finding: Finding) -> Finding:
    if finding.formula is None:
        return Finding(False, reason=f"it takes a residual, and {finding.reason}")
    scales = probes.scales(finding.formula.hidden)
    inputs = [probes.noise(1, len(scales), finding.formula.hidden) * scales for _ in range(2)]
    for training in (False, True):
        stand_in.set_training(training)
        whole = partial(forward, stand_in.root)
        try:
            adds = probes.agree(whole, lambda x, residual: stand_in.forward(x) + residual, inputs)
        except Exception:  # a stranger's forward may raise anything
            adds = False
        if not adds:
            return Finding(False, reason="it does more with the residual than add it to its result")
    return replace(finding, adds_residual=True)


def examine(
    module: nn.Module, forward: Callable[..., Any], memo: Memo[Finding] | None = None
) -> Finding:
    """Leaves no trace in the module. `memo` spares the work for one that is like an earlier one."""
    if memo is not None and (known := memo.find(module, forward)):
        return known
    shapes = structure.direct(module) or structure.nested(module)
    if not shapes:
        return Finding(False, reason=NOT_AN_MLP)
    plain, takes_residual = liger.without_triton(forward), _takes_residual(forward)
    premises = Premises(module, forward)
    held = [forward, *state.held_by(module)[1]]
    around, draws = state.Snapshot(state.reached_from(held)), Draws(held)
    with probes.laboratory():
        try:
            stand_in = StandIn(
                module, partial(without_residual, plain) if takes_residual else plain
            )
        except Exception as error:  # its class may forbid anything
            return Finding(False, reason=f"it cannot be copied ({probes.describe(error)})")
        finding = _examine_each_way(stand_in, shapes)
        if takes_residual and finding.token_wise:
            finding = _with_residual(stand_in, plain, finding)
    if any(isinstance(leaf, Tensor) for leaf in tree_leaves(around.new_values())):
        around.restore()
        finding = Finding(False, reason="its forward sets a tensor aside, outside the module")
    if draws.have_happened():
        draws.undo()
        finding = Finding(False, reason=f"its forward {DRAWS}")
    finding = replace(finding, written=premises.changed(module))
    if memo is not None:
        memo.add(module, forward, stand_in.reads, finding)
    return finding
