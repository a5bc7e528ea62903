"""Which bundle some tensors call for: its parameters, their shapes, and its spec."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tilemlp import _capi as capi
from tilemlp._capi import Param

DTYPES = {
    torch.float32: capi.Dtype.FP32,
    torch.float16: capi.Dtype.FP16,
    torch.bfloat16: capi.Dtype.BF16,
}

PLAIN_TYPES = (Tensor, nn.Parameter)

# For each layout, its weights in the order that they are passed around.
WEIGHTS = {
    "ungated": (Param.UP, Param.DOWN),
    "separate": (Param.GATE, Param.UP, Param.DOWN),
    "stacked": (Param.GATE_UP, Param.DOWN),
    "interleaved": (Param.GATE_UP, Param.DOWN),
}


class Form(NamedTuple):
    """What the shapes of the weights do not say."""

    activation: str
    layout: str  # a key of WEIGHTS
    weight_order: str
    dtype: torch.dtype  # to compute in, or with `fp8` to cast from and to
    fp8: bool = False
    routed: bool = False  # every parameter has a leading axis of experts
    ranks: tuple[int, ...] = ()  # of each weight's adapter, or 0; empty if there is none at all
    fp32_factors: bool = False
    nf4_units: int = 0  # the intermediate size, if the weights are NF4 codes


class Layer(NamedTuple):
    """All that a bundle depends on."""

    form: Form
    hidden: int
    intermediate: int
    bias: bool
    experts: tuple[int, int] | None = None  # how many there are, and how many a token goes to

    @property
    def shapes(self) -> dict[Param, tuple[int, ...]]:
        """Of the weights, then any biases, then A and B of each adapter; all for one expert."""
        form, hidden, units = self.form, self.hidden, self.intermediate
        width = 2 * units if Param.GATE_UP in WEIGHTS[form.layout] else units
        sides = {
            weight: (hidden, units) if weight == Param.DOWN else (width, hidden)
            for weight in WEIGHTS[form.layout]
        }
        step = 1 if form.weight_order == "out_in" else -1
        shapes: dict[Param, tuple[int, ...]] = {one: side[::step] for one, side in sides.items()}
        if self.bias:
            shapes |= {Param[f"{one.name}_BIAS"]: side[:1] for one, side in sides.items()}
        for (weight, (outputs, inputs)), rank in zip(sides.items(), form.ranks, strict=False):
            if rank:
                shapes[Param[f"{weight.name}_A"]] = rank, inputs
                shapes[Param[f"{weight.name}_B"]] = outputs, rank
        return shapes

    @property
    def params(self) -> tuple[Param, ...]:
        return tuple(self.shapes)

    def stored_type(self, param: Param) -> torch.dtype | None:
        """In which the bundle reads it. NF4 codes are bytes, whatever their tensor says."""
        if self.form.nf4_units and param in WEIGHTS[self.form.layout]:
            return None
        return (
            torch.float32 if self.form.fp32_factors and param >= Param.GATE_A else self.form.dtype
        )

    def spec(self) -> dict[str, object]:
        form = self.form
        dtype_name = DTYPES[form.dtype].name.lower()
        suffix = "_fp8" * form.fp8 + "_nf4" * bool(form.nf4_units) + "_lora" * bool(form.ranks)
        kind = f"moe_{self.experts[1]}of{self.experts[0]}" if self.experts else "mlp"
        spec: dict[str, object] = {
            "name": f"{kind}_{self.hidden}x{self.intermediate}_{dtype_name}{suffix}",
            "hidden": self.hidden,
            "intermediate": self.intermediate,
            "activation": form.activation,
            "gated": form.layout != "ungated",
            "bias": self.bias,
            "dtype": dtype_name,
            "layout": "separate" if form.layout == "ungated" else form.layout,
            "weight_order": form.weight_order,
            "compute": "fp8" if form.fp8 else "dtype",
        }
        if self.experts:
            spec["experts"] = {"count": self.experts[0], "top_k": self.experts[1]}
        if form.ranks:
            pairs = zip(WEIGHTS[form.layout], form.ranks, strict=True)
            ranks = {weight.name.lower(): rank for weight, rank in pairs if rank}
            spec["adapter"] = {"rank": ranks, "dtype": "fp32" if form.fp32_factors else dtype_name}
        return spec | ({"weights": "nf4"} if form.nf4_units else {})


def sizes_of(form: Form, x: Tensor, params: Sequence[Tensor]) -> tuple[int, int]:
    """Hidden and intermediate."""
    if form.nf4_units:
        return x.shape[-1], form.nf4_units
    down = params[len(WEIGHTS[form.layout]) - 1]
    if down.dim() != 2 + form.routed or not down.numel():
        kind = "a matrix for each expert" if form.routed else "a matrix"
        raise ValueError(f"tilemlp: down must be {kind}, but has shape {tuple(down.shape)}")
    hidden, units = down.shape[-2:][:: 1 if form.weight_order == "out_in" else -1]
    return hidden, units


def check_width(x: Tensor, hidden: int) -> None:
    if x.shape[-1:] != (hidden,):
        raise ValueError(f"tilemlp: x has shape {tuple(x.shape)}, but the hidden size is {hidden}")


def layer_of(form: Form, x: Tensor, params: Sequence[Tensor]) -> Layer:
    """Checks every shape and device against the down weight's."""
    hidden, units = sizes_of(form, x, params)
    check_width(x, hidden)
    experts = None
    if form.routed:
        *params, _, indices = params
        experts = len(params[len(WEIGHTS[form.layout]) - 1]), indices.shape[-1]
    factors = 2 * sum(rank > 0 for rank in form.ranks)
    layer = Layer(form, hidden, units, len(params) > len(WEIGHTS[form.layout]) + factors, experts)
    for (param, sides), tensor in zip(layer.shapes.items(), params, strict=True):
        shape = (experts[0], *sides) if experts else sides
        if tensor.is_cuda and x.is_cuda and tensor.device != x.device:
            raise ValueError(
                f"tilemlp: {param.name.lower()} is on {tensor.device}, but x on {x.device}. "
                "nn.DataParallel is not supported: start a process for each card, with torchrun"
            )
        fits = tensor.shape == shape
        if layer.stored_type(param) is None:
            fits = tensor.numel() * tensor.dtype.itemsize == (shape[0] * shape[1] + 1) // 2
        if not fits or tensor.device != x.device:
            raise ValueError(
                f"tilemlp: {param.name.lower()} has shape {tuple(tensor.shape)} on "
                f"{tensor.device}, but x and down call for {tuple(shape)} on {x.device}"
            )
    return layer
