"""The forward that `patch` puts on a module. It chooses a path at each call."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from tilemlp import _sharding
from tilemlp._patching import children, liger, recognise
from tilemlp._patching.likeness import Memo
from tilemlp._patching.structure import linear_sizes
from tilemlp._paths import autograd, generated, generic, state
from tilemlp._paths.tiles import Block
from tilemlp._paths.watch import Unrepeatable
from tilemlp._policy import Policy

# Accelerate's hook takes over `forward`, and calls what it found there as `_old_forward`.
_SLOTS = ("_old_forward", "forward")

_PRIVATE = ("_", "ds_", "applied_pre_backward", "training", "forward")


def _slot(module: nn.Module) -> str:
    return next((slot for slot in _SLOTS if slot in vars(module)), "forward")


def installed(module: nn.Module) -> "Forward | None":
    found = vars(module).get(_slot(module))
    return found if isinstance(found, Forward) else None


@torch.compiler.assume_constant_result  # traced, is_exporting() is true under torch.compile too
def _is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch._C._is_tracing()


def _settings(module: nn.Module) -> Iterator[tuple[nn.Module, str, object]]:
    """The attributes that a finding may rest on: numbers, functions and the other children."""
    for name, value in vars(module).items():
        is_plain = isinstance(value, int | float | str | None) or inspect.isfunction(value)
        if (is_plain or inspect.isbuiltin(value)) and not name.startswith(_PRIVATE):
            yield module, name, value
    for name, child in module._modules.items():
        if linear_sizes(child) is None:
            yield module, name, child
            if child is not None and type(child) is not nn.Dropout:
                yield from _settings(child)


class Forward:
    """An object rather than a closure, so that a copied or pickled model gets its own."""

    def __init__(
        self, module: nn.Module, policy: Policy, memo: Memo[recognise.Finding] | None = None
    ) -> None:
        self.module, self.policy = module, policy
        earlier = installed(module)
        self.rebound: Callable[..., Any] | None = earlier.rebound if earlier else None
        self.calls = {"generated": 0, "generic": 0, "untiled": 0}
        self.reason = ""  # why the latest call was not generated

        # Compiled code cannot count in Python without being compiled again for each count.
        with torch.inference_mode(False):
            self.compiled_calls = torch.zeros(1, dtype=torch.int64, device="cpu")

        present = None if earlier else vars(module).get(_slot(module))
        if inspect.ismethod(present) and present.__self__ is module:
            self.rebound = present.__func__
        self._examine(memo)
        if present is not None and self.rebound is None:
            self.finding = recognise.Finding(False, reason="something else replaced its forward")

    @property
    def __code__(self) -> CodeType:
        """torch.export takes every forward for a function."""
        return (self.rebound or type(self.module).forward).__code__

    def _examine(self, memo: Memo[recognise.Finding] | None = None) -> None:
        self.finding = recognise.examine(
            self.module, self.rebound or type(self.module).forward, memo
        )
        self.settings = list(_settings(self.module))
        self.child_count = len(self.module._modules)

    def _is_stale(self) -> bool:
        for owner, name, value in self.settings:
            present = getattr(owner, name, None)
            if isinstance(value, (int, float, str)):
                if not isinstance(present, (int, float, str)) or present != value:
                    return True
            elif present is not value:
                return True
        return len(self.module._modules) != self.child_count

    def install(self) -> None:
        vars(self.module)[_slot(self.module)] = self

    def remove(self) -> None:
        module, slot = self.module, _slot(self.module)
        _sharding.release_zero3(module)
        if self.rebound is None and slot == "forward":
            del vars(module)[slot]
        else:
            vars(module)[slot] = (self.rebound or type(module).forward).__get__(module)

    def own(self, *args: Any, **kwargs: Any) -> Any:
        forward = liger.without_triton(self.rebound or type(self.module).forward)
        return forward(self.module, *args, **kwargs)

    def why_not_generated(self, training: bool = False) -> str | None:
        """As far as the modules tell. `training` asks as if the model were training."""
        finding = self.finding
        is_training = training or self.module.training
        if finding.formula is None or (is_training and not finding.holds_in_training):
            return finding.reason
        return children.obstacle(self.module, finding.formula, training)

    def why_not_tiled(self, tensors: list[Tensor]) -> str | None:
        if not self.finding.token_wise:
            return self.finding.reason
        parts = list(self.module.named_modules())[1:]
        if problem := generic.obstacle(parts, tensors):
            return problem
        # This is how PEFT gives each sequence, or each position, an adapter of its own.
        if any(child._forward_pre_hooks_with_kwargs for _, child in parts):
            return "a hook passes its layers arguments that may differ from token to token"
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = [*args, *kwargs.values(), None][0]
        if len(args) + len(kwargs) != 1 or not isinstance(x, Tensor) or x.dim() == 0:
            return self._untiled("it was not called with just one tensor", args, kwargs)
        if x.is_meta:
            return self.own(*args, **kwargs)
        if _is_exporting():
            self._refuse_if_fp8("it is being exported or traced")
            return self.own(*args, **kwargs)  # such a graph must stand without tilemlp
        if torch.compiler.is_compiling():
            y = None if self._is_stale() else self._try_generated(x)[0]
            return self._choose(x) if y is None else y
        return self._choose(x)

    def _refuse_if_fp8(self, reason: str) -> None:
        """Only the generated path has FP8, and no other may quietly take its place."""
        if self.policy.fp8:
            raise RuntimeError(
                f"tilemlp: this {type(self.module).__name__} cannot compute in FP8: {reason}. "
                'To run it in its own type, unpatch it, or patch it again without compute="fp8".'
            )

    def _try_generated(self, x: Tensor) -> tuple[Tensor | None, str]:
        """The result, or why there is none."""
        module, formula = self.module, self.finding.formula
        problem = self.why_not_generated()
        if problem is not None or formula is None:
            return None, problem or ""
        params, order = children.params(module, formula)
        if problem := generated.obstacle([x, *params], self.policy):
            return None, problem
        activation, calls = formula.activation, self.compiled_calls
        y = generated.run([x, *params], activation, formula.layout, order, self.policy, calls)
        return formula.finish(module, y), ""

    @torch.compiler.disable
    def _choose(self, x: Tensor) -> Tensor:
        if autograd.is_transformed():
            return self._untiled(autograd.TRANSFORMED, (x,), {})
        if x.is_nested:
            return self._untiled("its input is a nested tensor", (x,), {})
        if self._is_stale():
            self._examine()
        if partitioned := _sharding.zero3_among(self.module.parameters()):
            _sharding.hold_zero3(partitioned)
        y, reason = self._try_generated(x)
        if y is not None:
            self.calls["generated"] += 1
            return y

        self._refuse_if_fp8(reason)
        tensors = state.tensors_of(self.module)
        if problem := self.why_not_tiled([x, *tensors]):
            return self._untiled(problem, (x,), {})
        formula, last = self.finding.formula, None
        if formula is not None and self.finding.holds_in_training:
            last = children.last_layer(self.module, formula)
        try:
            y = generic.run(Block(self.own, tensors, self.module, last), x, self.policy)
        except Unrepeatable as refusal:
            y, reason = None, str(refusal)
        if y is None:
            return self._untiled(reason, (x,), {})
        self.calls["generic"] += 1
        self.reason = reason
        return y

    @torch.compiler.disable
    def _untiled(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._refuse_if_fp8(reason)
        generic.warn_untiled(reason)
        self.calls["untiled"] += 1
        self.reason = reason
        return self.own(*args, **kwargs)
