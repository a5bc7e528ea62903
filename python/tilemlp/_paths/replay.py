"""The circumstances of a forward pass, captured so that backward can run the block again alike."""

import contextlib
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tilemlp import _sharding
from tilemlp._paths import autograd

Slot = tuple[MutableMapping[str, Any], str, Any]  # a dictionary, a key, and its value in forward

# What `train()`, and PEFT's `disable_adapter()` and `set_adapter()`, change between the passes.
_SWITCHES = ("training", "_disable_adapters", "_active_adapter")

_ABSENT = object()


def module_slots(module: nn.Module) -> list[Slot]:
    """Its switches and tensors. FSDP1 sets new views for each pass, as ordinary attributes."""
    return [
        (table, key, value)
        for part in module.modules()
        for table in (vars(part), part._parameters, part._buffers)
        for key, value in table.items()
        if key in _SWITCHES or (isinstance(value, Tensor) and key != _sharding.FLAT_PARAMETER)
    ]


@contextlib.contextmanager
def _restored(slots: Sequence[Slot]) -> Iterator[None]:
    present = [(table, key, table.get(key, _ABSENT)) for table, key, _ in slots]
    for table, key, value in slots:
        table[key] = value
    try:
        yield
    finally:
        for table, key, value in present:
            if value is _ABSENT:
                del table[key]
            else:
                table[key] = value


@contextlib.contextmanager
def _hooks_muted(params: Iterable[Tensor]) -> Iterator[None]:
    """A tensor's hooks are to see its whole gradient, and not each tile's share as well."""
    muted = [(hooks, hooks.copy()) for param in params if (hooks := param._backward_hooks)]
    for hooks, _ in muted:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, contents in muted:
            hooks.update(contents)


class Circumstances:
    def __init__(self, device: torch.device, slots: Sequence[Slot]) -> None:
        self.device, self.slots = device, slots
        self.autocast_type = autograd.autocast_type(device)
        self.random_state = self._random_state()

    def _random_state(self) -> list[Tensor]:
        states = [torch.get_rng_state()]
        if self.device.type != "cpu":
            states.append(torch.get_device_module(self.device).get_rng_state(self.device))
        return states

    def _set_random_state(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(states[1], self.device)

    def autocast(self) -> torch.autocast:
        """Uncached: a cast that forward made without a graph must not be found again later."""
        dtype = self.autocast_type
        return torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False)

    @contextlib.contextmanager
    def again(self, params: Iterable[Tensor]) -> Iterator[None]:
        present = self._random_state()
        self._set_random_state(self.random_state)
        try:
            with _restored(self.slots), _hooks_muted(params):
                yield
        finally:
            self._set_random_state(present)
