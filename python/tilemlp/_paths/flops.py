"""The operations in a bundle's products, which FlopCounterMode cannot see by itself."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilemlp._paths.layer import Form, Layer


def rows(form: Form, inputs: Sequence[Tensor]) -> int:
    """One for each token, or one for each token and expert that it goes to."""
    return inputs[-1].numel() if form.routed else inputs[0].numel() // inputs[0].shape[-1]


def _sizes(layer: Layer) -> list[int]:
    """The multiplications for one row in each parameter's product. A bias has none."""
    return [shape[0] * shape[1] if len(shape) == 2 else 0 for shape in layer.shapes.values()]


def of_forward(layer: Layer, inputs: Sequence[Tensor]) -> int:
    return 2 * rows(layer.form, inputs) * sum(_sizes(layer))


def of_backward(
    layer: Layer, inputs: Sequence[Tensor], wanted: Sequence[bool], kept_rows: int
) -> int:
    """With the projections that it computes again. `wanted` is for each of the inputs."""
    entries = list(zip(layer.params, _sizes(layer), wanted[1:], strict=False))
    projections = sum(size for param, size, _ in entries if not param.name.startswith("DOWN"))
    down = sum(_sizes(layer)) - projections
    trained = [param.name for param, _, needed in entries if needed]
    passes_down = wanted[0] or any(wanted[1 + len(entries) :])
    passes_down = passes_down or any(not name.startswith("DOWN") for name in trained)
    per_row = down * passes_down + projections * wanted[0]
    per_row += sum(size for _, size, needed in entries if needed)
    count = rows(layer.form, inputs)
    recomputed_rows = count - kept_rows if passes_down or trained != ["DOWN_BIAS"] else 0
    return 2 * (count * per_row + recomputed_rows * projections)


@torch.library.custom_op("tilemlp::products", mutates_args=())
def announce(x: Tensor, operations: int) -> None:
    """Does nothing, but a dispatch mode sees it."""


announce.register_fake(lambda x, operations: None)


@register_flop_formula(torch.ops.tilemlp.products)
def _announced(x: torch.Size, operations: int, **_: object) -> int:
    return operations


def are_watched() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0
