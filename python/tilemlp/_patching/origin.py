"""Recognises another library's layers by their forward, without importing that library."""

import functools
from typing import Any

import torch
from torch import nn


@functools.lru_cache(maxsize=256)
def _find_name(function: Any) -> str:
    """By its globals, since a wrapper may have copied the `__module__` of what it replaced."""
    home = getattr(function, "__globals__", {}).get("__name__")
    return f"{home}.{getattr(function, '__qualname__', '')}"


@torch.compiler.assume_constant_result
def _name(function: Any) -> str:
    return _find_name(function)


def is_lora_kernel(forward: Any) -> bool:
    """axolotl's or Unsloth's forward for an MLP with adapters, which stands for its class's."""
    home, _, name = _name(forward).rpartition(".")
    return home.startswith(("axolotl.", "unsloth.")) and name.startswith("apply_lora_mlp")


def of_forward(layer: nn.Module) -> str:
    """Such as "peft.tuners.lora.layer.Linear.forward"."""
    return _name(type(layer).forward)
