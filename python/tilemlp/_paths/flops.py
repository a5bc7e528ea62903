"""The operations in a bundle's products, which FlopCounterMode cannot see by itself.

`inputs` is x, then the weights from first to last, then any biases, and last any routing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula


def rows(inputs: Sequence[Tensor]) -> int:
    """One for each token, or one for each token and expert that it goes to."""
    is_routed = inputs[1].dim() == 3
    return inputs[-1].numel() if is_routed else inputs[0].numel() // inputs[0].shape[-1]


def size(weight: Tensor) -> int:
    """The elements that a row is multiplied by."""
    return weight.shape[-2] * weight.shape[-1]


def of_forward(inputs: Sequence[Tensor], weight_count: int) -> int:
    return 2 * rows(inputs) * sum(map(size, inputs[1 : 1 + weight_count]))


def of_backward(
    inputs: Sequence[Tensor], weight_count: int, wanted: Sequence[bool], kept_rows: int
) -> int:
    """With the projections that it computes again."""
    sizes = [size(weight) for weight in inputs[1 : 1 + weight_count]]
    projections, down = sum(sizes[:-1]), sizes[-1]
    passes_down = any(wanted[:weight_count]) or any(wanted[1 + weight_count : -1])
    per_row = down * passes_down + projections * wanted[0]
    per_row += sum(one for one, needed in zip(sizes, wanted[1:], strict=False) if needed)
    recomputed_rows = rows(inputs) - kept_rows if passes_down or wanted[weight_count] else 0
    return 2 * (rows(inputs) * per_row + recomputed_rows * projections)


@torch.library.custom_op("tilemlp::products", mutates_args=())
def announce(x: Tensor, operations: int) -> None:
    """Does nothing, but a dispatch mode sees it."""


announce.register_fake(lambda x, operations: None)


@register_flop_formula(torch.ops.tilemlp.products)
def _announced(x: torch.Size, operations: int, **_: object) -> int:
    return operations


def are_watched() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0
