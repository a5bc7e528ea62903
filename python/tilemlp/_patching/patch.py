"""Finds a model's MLPs, and puts our forward on them."""

import warnings

from torch import Tensor, nn

from tilemlp._patching import adapted, children, liger, nf4
from tilemlp._patching.experts.examine import RoutedFormula
from tilemlp._patching.formula import Formula
from tilemlp._patching.forward import Forward
from tilemlp._patching.replacement import Replacement, installed
from tilemlp._patching.report import Report
from tilemlp._patching.search import Search
from tilemlp._patching.structure import linear_sizes
from tilemlp._paths import generated
from tilemlp._policy import Size, read_policy


def _why_not_generated(forward: Forward) -> str | None:
    """As far as can be told before a call, when shards are not gathered and x is unknown."""
    if problem := forward.why_not_generated(training=True):
        return forward.why_not_tiled([]) or problem
    parts = [part for part in forward.module.modules() if not nf4.is_4bit(part)]
    params: list[Tensor] = [param for part in parts for param in part.parameters(recurse=False)]
    if problem := generated.stored_obstacle(params):
        return problem
    if forward.policy.fp8 and (formula := forward.finding.formula):
        down = children.layers(forward.module, formula)[-1]
        return generated.fp8_size_obstacle(linear_sizes(down) or ())
    return None


def _describe(forward: Replacement, formula: Formula) -> str:
    gating = {"ungated": "ungated", "separate": "gated"}.get(formula.layout)
    words = [formula.title, gating or f"gated ({formula.layout})"]
    if isinstance(formula, RoutedFormula):
        return ", ".join([f"{formula.count} routed experts", *words])
    words += adapted.describe(children.layers(forward.module, formula))
    return ", ".join(words + ["FP8"] * forward.policy.fp8)


def _enter(report: Report, name: str, forward: Replacement) -> None:
    """Experts have no generic path, so the search takes only those that are generated."""
    problem = _why_not_generated(forward) if isinstance(forward, Forward) else None
    (report.generic if problem else report.generated).append(name)
    report._forwards[name] = forward
    if problem:
        report._notes[name] = problem
    elif formula := forward.finding.formula:
        report._notes[name] = _describe(forward, formula)


def _require_generated(report: Report) -> None:
    if report.generic:
        first, *others = report.generic
        who = (first or "the model") + (f" and {len(others)} more" if others else "")
        raise ValueError(
            f"tilemlp: {who} cannot compute in FP8, so nothing was patched: "
            f'{report._notes[first]}. Leave compute="fp8" out, or pass only the modules that can.'
        )


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"tilemlp: expected a torch.nn.Module, got {type(model).__name__}")


def patch(
    model: nn.Module,
    *,
    budget: Size | None = None,
    rows: int | None = None,
    count: int | None = None,
    keep: Size | None = None,
    compute: str | None = None,
) -> Report:
    """Tiles every MLP in `model`, in place, and says what it did. Patching again replaces.

    Give at most one of `budget` (scratch, as bytes or "512MiB"), `rows` (tokens per tile) and
    `count` (tiles). `keep` ("all", or a size) is what each layer may hold from forward to backward
    to spare recomputing. With `compute="fp8"` every product is in FP8, and an MLP that cannot do
    that raises an error, here or when it is called.
    """
    require_module(model)
    report, policy = Report(), read_policy(budget, rows, count, keep, compute)
    search = Search(model, policy)
    report.skipped = search.skipped
    for name, forward in search.forwards.items():
        _enter(report, name, forward)
    if policy.fp8:
        _require_generated(report)
    for forward in report._forwards.values():
        forward.install()
    liger.watch(model, (forward.module for forward in report._forwards.values()))
    if not report.generated and not report.generic:
        warnings.warn(
            f"patch changed nothing in this {type(model).__name__}\n{report}", stacklevel=2
        )
    elif policy.fp8 and report.skipped:
        warnings.warn(f"what patch skipped does not compute in FP8\n{report}", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every patched module in `model` its own forward back."""
    require_module(model)
    liger.stop_watching(model)
    for module in model.modules():
        if forward := installed(module):
            forward.remove()
