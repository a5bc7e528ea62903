"""One layer with its data, and what its results should be."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from bench.shapes import Shape

Results = dict[str, Tensor]  # "y", "dx", and each parameter's gradient under its name

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}

# The reference takes this many tokens x units at a time: about 20 GiB of activations.
REFERENCE_ELEMENTS = 3 << 28


class Layer(nn.Module):
    """The untiled layer, as a model would write it."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        hidden, units, dtype = shape.hidden, shape.intermediate, DTYPES[shape.dtype]
        self.gate_proj = nn.Linear(hidden, units, shape.bias, dtype=dtype) if shape.gated else None
        self.up_proj = nn.Linear(hidden, units, shape.bias, dtype=dtype)
        self.down_proj = nn.Linear(units, hidden, shape.bias, dtype=dtype)
        self.act_fn = {"silu": nn.SiLU(), "gelu_tanh": nn.GELU("tanh")}[shape.activation]
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)

    @property
    def projections(self) -> list[str]:
        return ["gate_proj"] * (self.gate_proj is not None) + ["up_proj", "down_proj"]

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.act_fn(self.up_proj(x)))
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def autograd_step(
    forward: Callable[[Tensor], Tensor], layer: nn.Module, x: Tensor, dy: Tensor
) -> Results:
    """Leaves no gradient on `layer`, so that every step starts alike."""
    x = x.detach().requires_grad_()
    try:
        y = forward(x)
        y.backward(dy)
        grads = {"dx": x.grad} | {name: value.grad for name, value in layer.named_parameters()}
        return {"y": y.detach()} | {name: grad for name, grad in grads.items() if grad is not None}
    finally:
        layer.zero_grad()


def relative_errors(results: Results, exact: Results) -> dict[str, float]:
    """Relative L2 error per result; NaN or infinite if any value is."""
    errors = {}
    for name, expected in exact.items():
        pieces = zip(*(t.flatten().split(1 << 27) for t in (results[name], expected)), strict=True)
        norms = torch.stack([torch.stack(((a - b).norm(), b.norm())) for a, b in pieces])
        error, size = norms.norm(dim=0).tolist()
        errors[name] = error / size
    return errors


@dataclass
class Reference:
    exact: Results
    untiled_errors: dict[str, float]


class Problem:
    def __init__(self, shape: Shape, tokens: int, device: str) -> None:
        self.shape, self.tokens, self.device = shape, tokens, device
        torch.manual_seed(0)
        with torch.device(device):
            self.layer = Layer(shape)
            self.x = torch.randn(tokens, shape.hidden, dtype=DTYPES[shape.dtype])
            self.dy = torch.randn_like(self.x)

    @cached_property
    def outputs(self) -> Results:
        """Buffers for the contenders that allocate none."""
        like = {"y": self.x, "dx": self.x} | dict(self.layer.named_parameters())
        return {name: torch.empty_like(tensor) for name, tensor in like.items()}

    @cached_property
    def reference(self) -> Reference:
        """By autograd in the next wider type. Where the tokens are too many for the untiled
        layer, its errors are those on as many as fit."""
        wide = torch.float64 if self.shape.dtype == "fp32" else torch.float32
        layer = copy.deepcopy(self.layer).to(wide)
        exact = {name: torch.empty_like(self.x, dtype=wide) for name in ("y", "dx")}
        exact |= {name: torch.zeros_like(value) for name, value in layer.named_parameters()}
        # TF32 holds bf16 operands exactly and rounds the rest eight times as finely as bf16 does.
        # Without it the largest reference would take half a minute.
        torch.backends.cuda.matmul.allow_tf32 = self.shape.dtype == "bf16"
        rows = REFERENCE_ELEMENTS // self.shape.intermediate
        for start in range(0, self.tokens, rows):
            x, dy = self.x[start : start + rows], self.dy[start : start + rows]
            part = autograd_step(layer, layer, x.to(wide), dy.to(wide))
            if start == 0:
                untiled = relative_errors(autograd_step(self.layer, self.layer, x, dy), part)
            for name in ("y", "dx"):
                exact[name][start : start + rows] = part.pop(name)
            for name in list(part):
                exact[name] += part.pop(name)
        torch.backends.cuda.matmul.allow_tf32 = False
        return Reference(exact, untiled)
