"""A forward of ours on a module: where it sits, what it has counted, and when it is out of date."""

import abc
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilemlp import _forking, _sharding
from tilemlp._patching import liger, origin
from tilemlp._patching.counter import CompiledCalls
from tilemlp._patching.likeness import Memo
from tilemlp._patching.premises import Premises
from tilemlp._patching.recognise import Finding
from tilemlp._paths import autograd, generic, operators
from tilemlp._policy import Policy

# Accelerate's hook takes over `forward`, and calls what it found there as `_old_forward`.
_SLOTS = ("_old_forward", "forward")

_replacements: "weakref.WeakSet[Replacement]" = weakref.WeakSet()
_examining = _forking.Lock()  # it borrows the process's random state


def _slot(module: nn.Module) -> str:
    return next((slot for slot in _SLOTS if slot in vars(module)), "forward")


def installed(module: nn.Module) -> "Replacement | None":
    found = vars(module).get(_slot(module))
    found = getattr(found, "__self__", found)
    return found if isinstance(found, Replacement) else None


@torch.compiler.assume_constant_result  # traced, is_exporting() is true under torch.compile too
def is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch._C._is_tracing()


@torch.compiler.assume_constant_result
def prepare_for_compiling(device: str) -> bool:
    """Runs while a graph is traced. It readies every forward, since others will share the graph."""
    memo: Memo[Finding] = Memo()
    for forward in _living():
        forward.refresh(memo)
        forward.prepare(device)
    return True


def _living() -> list["Replacement"]:
    return [one for one in list(_replacements) if "_modules" in vars(one.module)]  # not half copied


class Replacement(abc.ABC):
    """An object rather than a closure, so that a copied or pickled model gets its own."""

    finding: Finding

    def __init__(
        self, module: nn.Module, policy: Policy, memo: Memo[Finding] | None = None
    ) -> None:
        self.module, self.policy = module, policy
        earlier = installed(module)
        self.rebound: Callable[..., Any] | None = earlier.rebound if earlier else None
        self.calls = {"generated": 0, "generic": 0, "untiled": 0}
        self.reason = ""  # why the latest call was not generated
        self._start()

        present = None if earlier else vars(module).get(_slot(module))
        if inspect.ismethod(present) and present.__self__ is module:
            self.rebound = present.__func__
        self._examine(memo)
        if present is not None and self.rebound is None:
            self.finding = Finding(False, reason="something else replaced its forward")

    def _start(self) -> None:
        self.compiled_calls = CompiledCalls()
        self.short_calls = 0  # of one token for each sequence, which the module's forward ran
        self.is_keep_in_vain = False  # inside a checkpoint that is compiled
        self._premises: Premises | None = None
        self._group = _sharding.GroupMember(self.module)
        _replacements.add(self)

    def __getstate__(self) -> dict[str, Any]:
        calls = self.calls | {"generated": self.calls["generated"] + int(self.compiled_calls)}
        kept = ("module", "policy", "rebound", "reason", "finding")
        return {name: vars(self)[name] for name in kept} | {"calls": calls}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first call examines the module again, since its class may have changed."""
        self.module, self.policy, self.rebound = state["module"], state["policy"], state["rebound"]
        self.calls, self.reason, self.finding = state["calls"], state["reason"], state["finding"]
        self._start()

    @abc.abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def _examine(self, memo: Memo[Finding] | None = None) -> None:
        """Sets `finding`, and the premises on which it rests."""

    def _is_stale(self) -> bool:
        return self._premises is None or not self._premises.hold(self.module)

    def _is_fresh_when_compiled(self) -> bool:
        return self._premises is not None and self._premises.hold_when_compiled(self.module)

    def refresh(self, memo: Memo[Finding] | None = None) -> None:
        with _examining.current, autograd.only_modes([]):
            if self._is_stale():
                self._examine(memo)

    def _refresh_with_its_like(self) -> None:
        """What changed for one layer has probably changed for all, and one examination serves."""
        memo: Memo[Finding] = Memo()
        for forward in _living():
            if type(forward.module).forward is type(self.module).forward:
                forward.refresh(memo)

    def prepare(self, device: str) -> None:
        """Does beforehand what compiled code cannot."""
        self.compiled_calls.add_device(device)
        if self.policy.keep > 0 and operators.is_in_a_traced_checkpoint():
            self.is_keep_in_vain = True

    def install(self) -> None:
        """As a method: torch.compile tells other callables apart by identity, and so all layers."""
        vars(self.module)[_slot(self.module)] = self.__call__

    def remove(self) -> None:
        module, slot = self.module, _slot(self.module)
        _sharding.release_zero3(module)
        if self.rebound is None and slot == "forward":
            del vars(module)[slot]
        else:
            vars(module)[slot] = (self.rebound or self.original).__get__(module)

    @property
    def original(self) -> Callable[..., Any]:
        """The module's own forward, unbound."""
        if self.rebound is None or origin.is_lora_kernel(self.rebound):
            return type(self.module).forward
        return self.rebound

    def own(self, *args: Any, **kwargs: Any) -> Any:
        return liger.without_triton(self.original)(self.module, *args, **kwargs)

    def _counted(self, path: str, y: Tensor) -> Tensor:
        self.calls[path] += 1
        self._group.gather_before_backward(y)
        return y

    @torch.compiler.disable
    def _untiled(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._refuse_if_fp8(reason)
        generic.warn_untiled(reason)
        self.calls["untiled"] += 1
        self.reason = reason
        return self.own(*args, **kwargs)

    def _refuse_if_fp8(self, reason: str) -> None:
        """Only the generated path has FP8, and no other may quietly take its place."""
        if self.policy.fp8:
            raise RuntimeError(
                f"tilemlp: this {type(self.module).__name__} cannot compute in FP8: {reason}. "
                'To run it in its own type, unpatch it, or patch it again without compute="fp8".'
            )
