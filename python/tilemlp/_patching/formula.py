"""The formula of a whole MLP: traced through a stand-in, then confirmed by running both."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilemlp._patching import standin
from tilemlp._patching.standin import StandIn
from tilemlp._patching.structure import Structure
from tilemlp._tracing import activation as activations
from tilemlp._tracing import probes, tracer
from tilemlp._tracing.activation import Activation
from tilemlp._tracing.expression import Expression, Untraceable

_X, _DOWN = Expression("x"), Expression("down")


class Step(NamedTuple):
    """Something linear that follows the down projection."""

    kind: str  # "scale", "dropout" for the function, or "module" for a dropout layer
    value: Any  # the factor, the rate, or the layer's name


@dataclass(frozen=True)
class Formula:
    linears: tuple[str, ...]  # dotted names, in the order of a bundle's weights
    hidden: int
    layout: str
    activation: str  # as a spec states it
    title: str  # the activation, for the report
    tail: tuple[Step, ...] = ()
    trailing: tuple[str, ...] = ()  # dropout layers that only the tail calls
    inner: tuple[str, ...] = ()  # the others: the formula holds while they do nothing

    def finish(self, module: nn.Module, y: Tensor) -> Tensor:
        """The module's result, from its down projection's."""
        for kind, value in self.tail:
            if kind == "scale":
                y = y * value
            elif kind == "dropout":
                y = functional.dropout(y, value, module.training)
            else:
                y = module.get_submodule(value)(y)
        return y


@contextlib.contextmanager
def _replaced(root: nn.Module, forwards: Mapping[str, Callable[..., Tensor]]) -> Iterator[None]:
    layers = [root.get_submodule(name) for name in forwards]
    for layer, forward in zip(layers, forwards.values(), strict=True):
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _dropouts(stand_in: StandIn) -> dict[str, standin.Dropout]:
    parts = stand_in.root.named_modules()
    return {name: part for name, part in parts if isinstance(part, standin.Dropout)}


def _autocast_depth() -> int:
    """Counts every enclosing `autocast`, even one that is off, or is for an absent device."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class _Run(torch.overrides.TorchFunctionMode):
    """One traced call of the forward, in which the layers only hand out and read tags."""

    def __init__(
        self, stand_in: StandIn, structure: Structure, layout: str, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.activation: Expression | None = None
        self.steps: dict[Expression, Step] = {}  # the nodes that stand for a trailing dropout
        self.called_before_down: set[str] = set()
        self._root, self._dtype = stand_in.root, dtype
        self._autocast_depth = _autocast_depth()
        tokens = tracer.tokens_for(min(structure.hidden, structure.units))
        self._tracer = tracer.Tracer(tokens, layout)

        *projections, down = structure.linears
        outputs = zip(projections, activations.input_groups(layout), strict=True)
        forwards = {name: partial(self._project, name, group) for name, group in outputs}
        forwards[down] = partial(self._project_down, down)
        forwards |= {
            name: partial(self._drop, Step("module", name)) for name in _dropouts(stand_in)
        }
        x = self._tracer.tensor([_X], (1, tokens, structure.hidden), dtype)
        with _replaced(self._root, forwards), self._tracer, self:
            y = stand_in.forward(x)
        if y.dtype not in (dtype, torch.float64):  # the latter is that of the stand-in's weights
            raise Untraceable(f"it returns {y.dtype} for {dtype}")
        self.result = self._tracer.formula(y)

    def _output(self, name: str, formulas: list[Expression], x: Tensor) -> Tensor:
        if _autocast_depth() != self._autocast_depth:
            raise Untraceable(f"it sets autocast for {name} itself")
        layer: Any = self._root.get_submodule(name)
        return self._tracer.tensor(formulas, (*x.shape[:-1], *layer.out_shape), self._dtype)

    def _project(self, name: str, formulas: list[Expression], x: Tensor) -> Tensor:
        if self._tracer.formula(x) is not _X:
            raise Untraceable(f"{name} is not applied to the input itself")
        return self._output(name, formulas, x)

    def _project_down(self, name: str, x: Tensor) -> Tensor:
        formula = self._tracer.formula(x)
        if self.activation is not None or _X in formula.nodes():
            raise Untraceable(f"{name} is not applied once, to a function of the projections")
        self.activation = formula
        return self._output(name, [_DOWN], x)

    def _drop(self, step: Step, x: Tensor) -> Tensor:
        if self.activation is None:
            self.called_before_down.add(step.value)
            return x
        node = Expression(f"{step.kind} {step.value}", (self._tracer.formula(x),))
        self.steps[node] = step
        return self._tracer.tensor([node], x.shape, x.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and kwargs["p"]:
            return self._drop(Step("dropout", kwargs["p"]), args[0])
        return func(*args, **kwargs)

    def tail(self) -> tuple[Step, ...]:
        steps: list[Step] = []
        for node in self.result.nodes():
            number = node.operands[-1] if node.operands else None
            if node in self.steps:
                steps.append(self.steps[node])
            elif node.op in ("*", "/") and isinstance(number, float) and number:
                steps.append(Step("scale", number if node.op == "*" else 1 / number))
            elif node is not _DOWN:
                raise Untraceable("more than a dropout or a multiplier follows its last layer")
        return tuple(steps)


class Traced:
    """A formula for the stand-in's forward. Raises `Untraceable` if there is none."""

    def __init__(self, stand_in: StandIn, structure: Structure, layout: str) -> None:
        self._stand_in = stand_in
        stand_in.set_training(False)
        runs = [_Run(stand_in, structure, layout, dtype) for dtype in tracer.TYPES]
        run, tail = runs[0], runs[0].tail()
        assert run.activation is not None  # the tail starts from it
        activations.require_alike([[one.activation, one.result] for one in runs])
        found, linears = activations.from_expression(run.activation, layout), structure.linears
        if found.is_swapped and layout == "separate":  # so that it shares the built-in's bundle
            linears = (linears[1], linears[0], linears[2])
            found = Activation(layout, found.expression, found.built_in)

        dropouts = _dropouts(stand_in)
        last = {step.value for step in tail} - run.called_before_down
        self._activation = found
        self.formula = Formula(
            linears,
            structure.hidden,
            layout,
            found.text,
            found.built_in or found.text,
            tail,
            trailing=tuple(name for name in dropouts if name in last),
            inner=tuple(name for name in dropouts if name not in last),
        )
        if not self.holds(training=False):
            raise Untraceable(probes.DISAGREES)

    def _evaluate(self, x: Tensor) -> Tensor:
        root = self._stand_in.root
        *projections, down = (root.get_submodule(name) for name in self.formula.linears)
        parts = (projection(x).flatten(x.dim() - 1) for projection in projections)
        return self.formula.finish(root, down(self._activation.evaluate(*parts)))

    def holds(self, training: bool) -> bool:
        scales = probes.scales(self.formula.hidden)
        x = probes.noise(1, len(scales), self.formula.hidden) * scales
        self._stand_in.set_training(training)
        for name, dropout in _dropouts(self._stand_in).items():
            dropout.marks = name in self.formula.trailing
        return probes.agree(self._stand_in.forward, self._evaluate, [x])
