"""What the names and shapes of its weights allow a module of experts to be, before it is run."""

from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from tilemlp._patching import standin

PARAMETRIZATIONS = "parametrizations"  # the child in which PEFT's adapters sit during a call

Takes = Literal["one", "pair", "packed"]
Shapes = dict[str, tuple[int, ...]]

_PROJECTIONS: dict[Takes, tuple[str, ...]] = {
    "packed": ("gate_up_proj",),
    "pair": ("gate_proj", "up_proj"),
    "one": ("up_proj",),
}
_DOWN = "down_proj"


class Stack(NamedTuple):
    weights: tuple[str, ...]  # the projections, then down
    biases: tuple[str | None, ...]
    takes: Takes  # how the activation gets the projections' results
    weight_order: str
    experts: int
    hidden: int
    units: int

    @property
    def shapes(self) -> Shapes:
        width = 2 * self.units if self.takes == "packed" else self.units
        sides = [(width, self.hidden)] * (len(self.weights) - 1) + [(self.hidden, self.units)]
        step = 1 if self.weight_order == "out_in" else -1
        found: Shapes = {}
        for weight, bias, side in zip(self.weights, self.biases, sides, strict=True):
            found[weight] = self.experts, *side[::step]
            if bias:
                found[bias] = self.experts, side[0]
        return found


def stored(module: nn.Module) -> dict[str, Tensor]:
    """Its own tensors, as they are beneath any parametrization."""
    held = standin.attributes(module)
    parametrized: Any = module._modules.get(PARAMETRIZATIONS) or {}
    held |= {name: getattr(one, "original", None) for name, one in parametrized.items()}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def shapes(module: nn.Module) -> Shapes:
    """Of its own tensors, if they include a stack of down weights."""
    found = {
        name: tuple(getattr(one, "ds_shape", one.shape)) for name, one in stored(module).items()
    }
    return found if len(found.get(_DOWN, ())) == 3 else {}


def is_held_by(module: nn.Module) -> bool:
    return _DOWN in module._parameters and bool(shapes(module))


def fitting(held: Shapes) -> list[Stack]:
    """There may be two, since the shapes do not always tell which axis is the input's."""
    for takes, projections in _PROJECTIONS.items():
        weights = (*projections, _DOWN)
        if all(name in held for name in weights):
            biases = tuple(f"{one}_bias" if f"{one}_bias" in held else None for one in weights)
            count, rows, cols = held[_DOWN]
            stacks = [
                Stack(weights, biases, takes, "out_in", count, rows, cols),
                Stack(weights, biases, takes, "in_out", count, cols, rows),
            ]
            return [one for one in stacks if one.shapes.items() <= held.items()]
    return []
