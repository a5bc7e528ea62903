"""Recognises another library's layers by their forward, without importing that library."""

from typing import Any

import torch
from torch import nn


@torch.compiler.assume_constant_result
def _name(function: Any) -> str:
    """By its globals, since a wrapper may have copied the `__module__` of what it replaced."""
    home = getattr(function, "__globals__", {}).get("__name__")
    return f"{home}.{getattr(function, '__qualname__', '')}"


def of_forward(layer: nn.Module) -> str:
    """Such as "peft.tuners.lora.layer.Linear.forward"."""
    return _name(type(layer).forward)
