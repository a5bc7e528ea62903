"""The activation that some pointwise PyTorch code computes, as a spec would state it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tilemlp._building import generator
from tilemlp._tracing import probes, tracer
from tilemlp._tracing.expression import BUILT_INS, Expression, Untraceable
from tilemlp._tracing.tracer import PACKED_LAYOUTS, Tracer

GATE, UP = Expression("gate"), Expression("up")

_LAYOUTS = {"one": ("ungated",), "pair": ("separate",), "packed": PACKED_LAYOUTS}

# A larger constant may be a bound that no probe reaches, so numbers cannot show that it is idle.
_LARGEST_VISIBLE_CONSTANT = 1e3


@dataclass(frozen=True)
class Activation:
    layout: str  # a spec's, or "ungated"
    expression: Expression  # of GATE and UP, which are the first and last half if packed
    built_in: str | None = None  # that it equals
    is_swapped: bool = False  # the built-in acts on UP, and GATE multiplies it

    @property
    def text(self) -> str:
        """The value of a spec's `activation`."""
        if self.built_in is None:
            return self.expression.as_lua(*input_names(self.layout))
        swapped = f"function(first, last) return {self.built_in}(last) * first end"
        return swapped if self.is_swapped else self.built_in

    def evaluate(self, *inputs: Tensor) -> Tensor:
        """On gate and up, or on the one tensor of a packed or ungated layout."""
        if self.layout in PACKED_LAYOUTS:
            inputs = tracer.halves(inputs[0], self.layout)
        if self.built_in is None:
            return self.expression.evaluate(
                dict(zip(input_names(self.layout), inputs, strict=True))
            )
        gate, *up = inputs[::-1] if self.is_swapped else inputs
        value = BUILT_INS[self.built_in](gate)
        return value * up[0] if up else value


def input_names(layout: str) -> tuple[str, ...]:
    return ("up",) if layout == "ungated" else ("gate", "up")


def input_groups(layout: str) -> list[list[Expression]]:
    """What each input tensor stands for."""
    return {"ungated": [[UP]], "separate": [[GATE], [UP]]}.get(layout, [[GATE, UP]])


def _probes(layout: str, units: int) -> list[Tensor]:
    """Every size of gate beside every size of up."""
    scales = probes.scales(units)
    if layout == "ungated":
        return [probes.noise(len(scales), units) * scales]
    gate, up = (
        probes.noise(len(column), units) * column
        for column in torch.cartesian_prod(scales[:, 0], probes.scales()[:, 0]).split(1, -1)
    )
    return [tracer.pack(gate, up, layout)] if layout in PACKED_LAYOUTS else [gate, up]


def from_expression(expression: Expression, layout: str) -> Activation:
    """Under a built-in's name if it computes one, so that it shares that one's bundle."""
    traced = Activation(layout, expression)
    if all(abs(constant) <= _LARGEST_VISIBLE_CONSTANT for constant in expression.constants()):
        inputs = _probes(layout, 64)
        for is_swapped in (False, True)[: len(input_names(layout))]:
            for name in BUILT_INS:
                named = Activation(layout, expression, name, is_swapped)
                if probes.agree(traced.evaluate, named.evaluate, inputs):
                    return named
    keys = {"name": "traced", "hidden": 16, "intermediate": 16, "gated": layout != "ungated"}
    try:
        generator.load(keys | {"activation": traced.text})
    except ValueError as error:
        problem = str(error).splitlines()[0].rpartition("activation: ")[2]
        raise Untraceable(f"the compiler refuses its formula: {problem}") from None
    return traced


def require_alike(formulas: Sequence[Sequence[Expression | None]]) -> None:
    """Of what was traced in each of `tracer.TYPES`."""
    texts = [[one and one.as_lua() for one in found] for found in formulas]
    for dtype, text in zip(tracer.TYPES, texts, strict=True):
        if text != texts[0]:
            raise Untraceable(f"it computes something else in {dtype} than in {tracer.TYPES[0]}")


def _trace(fn: Callable[..., Tensor], units: int, layout: str, dtype: torch.dtype) -> Expression:
    tokens, groups = tracer.tokens_for(units), input_groups(layout)
    with Tracer(tokens, layout) as tracing:
        result = fn(*(tracing.tensor(one, (tokens, len(one) * units), dtype) for one in groups))
    return tracing.formula(result)


def _trace_and_confirm(fn: Callable[..., Tensor], units: int, layout: str) -> Activation:
    traced = [_trace(fn, units, layout, dtype) for dtype in tracer.TYPES]
    require_alike([[one] for one in traced])
    activation = from_expression(traced[0], layout)
    if not probes.agree(fn, activation.evaluate, _probes(layout, units)):
        raise Untraceable(probes.DISAGREES)
    return activation


def trace_activation(
    fn: Callable[..., Tensor], units: int, takes: Literal["one", "pair", "packed"]
) -> Activation:
    """The formula of `fn`, confirmed in value and gradient. Raises `Untraceable` if it has none.

    `fn` takes `[tokens, units]` tensors on the CPU: "one" for an ungated layer, or the "pair" of
    gate and up. Or it takes both "packed" in one `[tokens, 2 * units]`, stacked or interleaved.
    """
    problems = []
    with probes.laboratory():
        for layout in _LAYOUTS[takes]:
            try:
                return _trace_and_confirm(fn, units, layout)
            except Untraceable as problem:
                problems.append(str(problem))
            except Exception as error:  # a stranger's code may raise anything
                problems.append(f"it did not run on the CPU ({probes.describe(error)})")
    raise Untraceable(problems[0])
