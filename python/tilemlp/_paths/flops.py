"""The operations in a bundle's products, which FlopCounterMode cannot see by itself.

`inputs` is x, then the weights from first to last, then any biases.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula


def tokens(inputs: Sequence[Tensor]) -> int:
    return inputs[0].numel() // inputs[0].shape[-1]


def of_forward(inputs: Sequence[Tensor], weight_count: int) -> int:
    return 2 * tokens(inputs) * sum(weight.numel() for weight in inputs[1 : 1 + weight_count])


def of_backward(
    inputs: Sequence[Tensor], weight_count: int, wanted: Sequence[bool], kept_rows: int
) -> int:
    """With the projections that it computes again."""
    sizes = [weight.numel() for weight in inputs[1 : 1 + weight_count]]
    projections, down = sum(sizes[:-1]), sizes[-1]
    passes_down = any(wanted[:weight_count]) or any(wanted[1 + weight_count : -1])
    per_token = down * passes_down + projections * wanted[0]
    per_token += sum(size for size, needed in zip(sizes, wanted[1:], strict=False) if needed)
    recomputed_rows = tokens(inputs) - kept_rows if passes_down or wanted[weight_count] else 0
    return 2 * (tokens(inputs) * per_token + recomputed_rows * projections)


@torch.library.custom_op("tilemlp::products", mutates_args=())
def announce(x: Tensor, operations: int) -> None:
    """Does nothing, but a dispatch mode sees it."""


announce.register_fake(lambda x, operations: None)


@register_flop_formula(torch.ops.tilemlp.products)
def _announced(x: torch.Size, operations: int, **_: object) -> int:
    return operations


def are_watched() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0
