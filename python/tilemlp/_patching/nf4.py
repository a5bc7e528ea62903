"""Reads bitsandbytes' 4-bit layers, whose weights the kernels take just as they are stored."""

from typing import Any

import torch
from torch import Tensor, nn

from tilemlp._patching import origin
from tilemlp._paths.constants import NF4_BLOCK, NF4_NESTED_BLOCK

_FORWARD = "bitsandbytes.nn.modules.Linear4bit.forward"


def is_4bit(layer: nn.Module) -> bool:
    return type(layer) is not nn.Linear and origin.of_forward(layer) == _FORWARD


def _state(layer: Any) -> Any:
    """None until the layer is moved to a device. FSDP's weights lose it; the layer keeps it."""
    state = getattr(layer.weight, "quant_state", None)
    return layer.quant_state if state is None else state


def obstacle(layer: Any) -> str | None:
    """How the weight differs from NF4 as the kernels read it."""
    state = _state(layer)
    stated = layer.weight if state is None else state
    kind, block = getattr(stated, "quant_type", None), getattr(stated, "blocksize", None)
    if kind != "nf4":
        return f"is quantised as {kind}, and the kernels read only nf4"
    if block != NF4_BLOCK:
        return f"is quantised in blocks of {block}, and the kernels read only {NF4_BLOCK}"
    if state is None:
        return None
    if state.nested and state.state2.blocksize != NF4_NESTED_BLOCK:
        return f"has its scales quantised in blocks of {state.state2.blocksize}"
    if getattr(state, "packing_format_for_cpu", False):
        return "has been repacked by bitsandbytes for inference on this CPU"
    if tuple(state.shape) != (layer.out_features, layer.in_features):
        return f"was quantised from a weight of shape {tuple(state.shape)}"
    return None


def scales(layer: Any, device: torch.device) -> list[Tensor] | None:
    """As `Constants.nf4_scales` lists them, or None if they are not there in that form."""
    state = _state(layer)
    if state is None:
        return None
    blocks = -(-layer.out_features * layer.in_features // NF4_BLOCK)
    expected = [(state.absmax, torch.uint8 if state.nested else torch.float32, blocks)]
    if state.nested:
        expected += [
            (state.state2.absmax, torch.float32, -(-blocks // NF4_NESTED_BLOCK)),
            (state.state2.code, torch.float32, 256),
            (state.offset, torch.float32, 1),
        ]
    for tensor, dtype, count in expected:
        if type(tensor) is not Tensor or not tensor.is_contiguous():
            return None
        if tensor.dtype != dtype or tensor.numel() != count or tensor.device != device:
            return None
    return [tensor for tensor, _, _ in expected]


def codes(layer: Any) -> Tensor:
    """In FSDP1's flat parameter they seem to want a gradient, if anything else there does."""
    weight = layer.weight
    return weight.detach() if weight.requires_grad else weight


def compute_type(layer: Any, given: torch.dtype) -> torch.dtype:
    """What the layer computes in, without autocast, for an input of that type."""
    follows_input = not layer.compute_type_is_set and given != torch.float16
    return given if follows_input or layer.compute_dtype is None else layer.compute_dtype


def widened_type(layer: Any) -> torch.dtype:
    """That of the weight before it was quantised."""
    state = _state(layer)
    return layer.weight.dtype if state is None else state.dtype
