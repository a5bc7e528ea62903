"""The circumstances of a forward pass, captured so that backward can run the block again alike."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from tilemlp._paths import autograd, state
from tilemlp._paths.watch import random_state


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


@contextlib.contextmanager
def _thawed(params: Iterable[Tensor]) -> Iterator[None]:
    """PEFT freezes an adapter when it switches to another."""
    frozen = [param.requires_grad_() for param in params if not param.requires_grad]
    try:
        yield
    finally:
        for param in frozen:
            param.requires_grad_(False)


class Circumstances:
    """Autocast, the random state, and the module's attributes, tables and hooks."""

    def __init__(self, x: Tensor, module: nn.Module | None) -> None:
        self.device = x.device
        self.autocast_type = autograd.autocast_type(x)
        self.random_state = random_state(x.device)
        self.holders, self.other_objects = state.held_by(module)
        self.module_state = state.Snapshot(self.holders)

    def _set_random_state(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(states[1], self.device)

    def rewind_random_state(self) -> None:
        self._set_random_state(self.random_state)

    def autocast(self) -> torch.autocast:
        """Uncached: a cast that forward made for one tile must not be found again later."""
        dtype = self.autocast_type
        return torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False)

    @contextlib.contextmanager
    def again(self, trained: Sequence[Tensor]) -> Iterator[None]:
        present = random_state(self.device)
        self.rewind_random_state()
        try:
            with self.module_state.restored(), _thawed(trained), _hooks_muted(trained):
                yield
        finally:
            self._set_random_state(present)
