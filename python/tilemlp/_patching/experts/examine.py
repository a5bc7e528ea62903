"""Finds out what a module of experts computes, without reading a weight.

Its activation is traced at its real width. Then a narrow copy of the module, with random weights,
runs the module's whole forward beside the formula.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilemlp._patching import liger, standin
from tilemlp._patching.experts import stack as stacks
from tilemlp._patching.experts.stack import Stack
from tilemlp._patching.formula import Formula
from tilemlp._patching.likeness import Memo
from tilemlp._patching.recognise import Finding
from tilemlp._paths import routed
from tilemlp._tracing import probes
from tilemlp._tracing.activation import Activation, trace_activation
from tilemlp._tracing.expression import Untraceable

_HIDDEN, _UNITS, _TOP_K = 32, 24, 8
_NAMED_LIKE_A_SIZE = re.compile(r"hidden|intermediate|dim|size")

# transformers means these to compute the same, but only batched_mm runs on the CPU in float64.
_LIKE_BATCHED = ("auto", "batched_mm", "grouped_mm", "sonicmoe", "deepgemm")


@dataclass(frozen=True, kw_only=True)
class RoutedFormula(Formula):
    """Its `linears` are the names of the stacks of weights."""

    biases: tuple[str | None, ...]
    weight_order: str
    count: int
    units: int
    arguments: tuple[str, ...]  # what its forward calls x, the indices and the routing weights


class _Config:
    """A config with another implementation of experts. Setting that would reach the real one's."""

    def __init__(self, config: object, implementation: str) -> None:
        self._config, self._experts_implementation = config, implementation

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _pointwise(module: Any, takes: stacks.Takes, *parts: Tensor) -> Tensor:
    """A guess, from transformers' conventions."""
    if takes == "packed" and hasattr(module, "_apply_gate"):
        return module._apply_gate(*parts)
    gate, *up = parts[0].chunk(2, -1) if takes == "packed" else parts
    value = getattr(module, "act_fn", functional.silu)(gate)
    return value * up[0] if up else value


def code_of(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A function that names all that a finding rests on, some of which forward only looks up."""

    def names(module: Any) -> object:
        flags = module.has_gate, module.has_bias, module.is_transposed, module.has_post_expert_norm
        return forward, module._apply_gate, module.act_fn, flags

    return names


class _Trial:
    """The stand-in, narrowed, with a routing that reaches every expert.

    Two tokens in three go to the same few, which shows a limit on an expert's rows.
    """

    def __init__(self, stand_in: standin.StandIn, real: Stack, activation: Activation) -> None:
        self._stand_in, self._activation = stand_in, activation
        units = _HIDDEN if real.units == real.hidden else _UNITS
        self._stack = narrow = real._replace(hidden=_HIDDEN, units=units)
        self._state = vars(stand_in.root)
        sizes = {2 * real.units: 2 * units, real.units: units, real.hidden: _HIDDEN}
        for name, value in self._state.items():
            if type(value) is int and _NAMED_LIKE_A_SIZE.search(name):
                self._state[name] = sizes.get(value, value)

        top_k = self._state.get("top_k", min(real.experts, _TOP_K, max(2, real.experts // 4)))
        scales = probes.scales(_HIDDEN)
        scales = scales.repeat(-(-2 * real.experts // (top_k * len(scales))), 1)
        rows = torch.arange(len(scales) * top_k).view(-1, top_k)
        scales, rows = scales.repeat(3, 1), torch.cat([rows, rows[:1].expand(2 * len(rows), -1)])
        self._index = torch.randperm(real.experts)[rows % real.experts]
        self._inputs = [probes.noise(len(scales), _HIDDEN) * scales, probes.noise(*rows.shape)]
        for shape in narrow.shapes.values():  # flat, so that each gradient is compared as a whole
            self._inputs.append(probes.noise(*shape).view(1, -1) * _HIDDEN**-0.5)

    def _unflatten(self, flat: tuple[Tensor, ...]) -> dict[str, Tensor]:
        pairs = zip(self._stack.shapes.items(), flat, strict=True)
        return {name: tensor.view(shape) for (name, shape), tensor in pairs}

    def _theirs(self, index: Tensor, x: Tensor, weights: Tensor, *flat: Tensor) -> Tensor:
        self._state.update(self._unflatten(flat))
        return self._stand_in.forward(x, index.clone(), weights)

    def _ours(self, index: Tensor, x: Tensor, weights: Tensor, *flat: Tensor) -> Tensor:
        stack, tensors = self._stack, self._unflatten(flat)
        product = "tkoi,tki->tko" if stack.weight_order == "out_in" else "tkio,tki->tko"
        chosen = index.clamp(max=stack.experts - 1)

        def project(place: int, rows: Tensor) -> Tensor:
            bias = stack.biases[place]
            rows = torch.einsum(product, tensors[stack.weights[place]][chosen], rows)
            return rows + tensors[bias][chosen] if bias else rows

        rows = x[:, None].expand(*index.shape, -1)
        parts = [project(place, rows) for place in range(len(stack.weights) - 1)]
        answers = project(-1, self._activation.evaluate(*parts))
        return (answers * (weights * (index < stack.experts))[..., None]).sum(1)

    def _agree(self, index: Tensor, implementation: str) -> bool:
        config = self._state.get("config")
        if getattr(config, "_experts_implementation", None) in _LIKE_BATCHED:
            self._state["config"] = _Config(config, implementation)
        try:
            theirs, ours = partial(self._theirs, index), partial(self._ours, index)
            return probes.agree(theirs, ours, self._inputs)
        finally:
            self._state["config"] = config

    def problem(self) -> str | None:
        for training in (False, True):
            self._stand_in.set_training(training)
            if not self._agree(self._index, "batched_mm"):
                return "it computes something other than a weighted sum of its experts' MLPs"
        beyond = self._index.clone()
        beyond[::2, 0] = self._stack.experts
        try:
            is_idle = self._agree(beyond, "eager")
        except (IndexError, RuntimeError):  # it is never given such an index
            is_idle = True
        return None if is_idle else "it gives a meaning to an index beyond its weights"


def _formula(stand_in: standin.StandIn, stack: Stack, arguments: tuple[str, ...]) -> RoutedFormula:
    if others := stand_in.other_tensors():
        raise Untraceable(f"it also holds {others[0]}")
    for part in stand_in.root.modules():
        if isinstance(part, standin.Dropout):
            raise Untraceable("it holds a dropout")
    pointwise = partial(_pointwise, stand_in.root, stack.takes)
    activation = trace_activation(pointwise, stack.units, stack.takes)
    if problem := _Trial(stand_in, stack, activation).problem():
        raise Untraceable(problem)
    if others := stand_in.other_tensors():  # a buffer counts only once it has been read
        raise Untraceable(f"it also holds {others[0]}")
    return RoutedFormula(
        stack.weights,
        stack.hidden,
        activation.layout,
        activation.text,
        activation.built_in or activation.text,
        biases=stack.biases,
        weight_order=stack.weight_order,
        count=stack.experts,
        units=stack.units,
        arguments=arguments,
    )


def _why_not_stacks(module: nn.Module, held: stacks.Shapes) -> str:
    if held:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in held.items())
        return f"its weights do not fit together as experts' do: {shapes}"
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return "its routed experts are modules of their own, and not stacks of weights"
    return "it does not hold its routed experts as down_proj and its like, stacked on three axes"


def examine(
    module: nn.Module, forward: Callable[..., Any], memo: Memo[Finding] | None = None
) -> Finding:
    """Leaves no trace in the module. A finding has a formula, or else says why not."""
    held = stacks.shapes(module)
    if not (fitting := stacks.fitting(held)):
        return Finding(False, reason=_why_not_stacks(module, held))
    if problem := routed.count_obstacle(fitting[0].experts):
        return Finding(False, reason=problem)
    arguments = tuple(inspect.signature(forward).parameters)[1:4]
    if len(arguments) < 3:
        return Finding(False, reason="its forward does not take a routing's indices and weights")
    if memo is not None and (known := memo.find(module, forward)):
        return known

    problems: list[str] = []
    reads: dict[str, set[str]] = {}
    with probes.laboratory():
        for stack in fitting:
            try:
                left_out = {*stack.shapes, stacks.PARAMETRIZATIONS}
                stand_in = standin.StandIn(module, liger.without_triton(forward), left_out)
                reads = stand_in.reads
                finding = Finding(True, _formula(stand_in, stack, arguments))
                break
            except Untraceable as refusal:
                problems.insert(0, str(refusal))
            except Exception as error:  # a stranger's forward may raise anything
                problems.append(f"its forward did not run on a copy ({probes.describe(error)})")
        else:
            return Finding(False, reason=problems[0])
    if memo is not None:
        memo.add(module, forward, reads, finding)
    return finding
