"""Counts the calls of compiled code, which would be compiled again for each count in Python."""

from typing import Any, ClassVar

import torch
from torch import Tensor


class CompiledCalls:
    """It has a tensor on each device in use, since a CUDA graph can hold none from the host."""

    _devices: ClassVar[set[str]] = set()

    def __init__(self, earlier: int = 0) -> None:
        self.earlier = earlier
        self.on: dict[str, Tensor] = {}
        for device in list(self._devices):
            self.add_device(device)

    def add_device(self, device: str) -> None:
        if device not in self.on:
            with torch.inference_mode(False):
                self.on[device] = torch.zeros(1, dtype=torch.int64, device=device)
            # Otherwise a CUDA graph would count in a copy.
            torch._dynamo.mark_static_address(self.on[device], guard=False)
            self._devices.add(device)

    def __int__(self) -> int:
        return self.earlier + sum(map(int, self.on.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledCalls, (int(self),)
