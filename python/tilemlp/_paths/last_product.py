"""Spares a replay the value of a block's last product, of which backward needs only gradients."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tilemlp._paths import autograd
from tilemlp._paths.watch import Watch


class _GradientOnly(torch.autograd.Function):
    """A linear layer's backward, behind a result of zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return x.new_zeros(*x.shape[:-1], weight.shape[0])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> autograd.Grads:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        dy_rows = dy.flatten(0, -2)
        return (
            dy @ weight if wanted[0] else None,
            dy_rows.T @ x.flatten(0, -2) if wanted[1] else None,
            dy_rows.sum(0) if wanted[2] else None,
        )


def _without_value(*tensors: Any) -> Tensor:
    x = tensors[0]
    if (dtype := autograd.autocast_type(x)) and x.dtype != torch.float64:
        tensors = tuple(None if tensor is None else tensor.to(dtype) for tensor in tensors)
    return _GradientOnly.apply(*tensors)


@contextlib.contextmanager
def replaced(layer: nn.Module | None, watch: Watch | None, needs_value: bool) -> Iterator[None]:
    """`watch` sees the layer as one call, so that its trace is the same with and without value."""
    if layer is None or (needs_value and watch is None):
        yield
        return
    own = layer.forward

    def forward(x: Tensor) -> Tensor:
        inputs: list[Any] = [x, layer.weight, layer.bias]
        if watch is None:
            return _without_value(*inputs)
        with watch.as_one_call("linear", inputs) as results:
            results.append(own(x) if needs_value else _without_value(*inputs))
        return results[0]

    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        del vars(layer)["forward"]
