"""The forward that `patch` puts on a module. It chooses a path at each call."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilemlp import _forking, _sharding
from tilemlp._patching import adapted, children, liger, recognise
from tilemlp._patching.counter import CompiledCalls
from tilemlp._patching.likeness import Memo
from tilemlp._patching.premises import Premises
from tilemlp._paths import autograd, generated, generic, parallel, state
from tilemlp._paths.tiles import Block
from tilemlp._paths.watch import Unrepeatable
from tilemlp._policy import Policy

# Accelerate's hook takes over `forward`, and calls what it found there as `_old_forward`.
_SLOTS = ("_old_forward", "forward")

_MOST_DECODED_SEQUENCES = 64

_forwards: "weakref.WeakSet[Forward]" = weakref.WeakSet()
_examining = _forking.Lock()  # it borrows the process's random state


def _slot(module: nn.Module) -> str:
    return next((slot for slot in _SLOTS if slot in vars(module)), "forward")


def installed(module: nn.Module) -> "Forward | None":
    found = vars(module).get(_slot(module))
    found = getattr(found, "__self__", found)
    return found if isinstance(found, Forward) else None


@torch.compiler.assume_constant_result  # traced, is_exporting() is true under torch.compile too
def _is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch._C._is_tracing()


@torch.compiler.assume_constant_result
def _prepare_for_compiling(device: str) -> bool:
    """Runs while a graph is traced. It readies every forward, since others will share the graph."""
    memo: Memo[recognise.Finding] = Memo()
    for forward in _living():
        forward.refresh(memo)
        forward.find_split()
        forward.compiled_calls.add_device(device)
    return True


def _living() -> list["Forward"]:
    return [one for one in list(_forwards) if "_modules" in vars(one.module)]  # not half copied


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
        self._start()

        present = None if earlier else vars(module).get(_slot(module))
        if inspect.ismethod(present) and present.__self__ is module:
            self.rebound = present.__func__
        self._examine(memo)
        if present is not None and self.rebound is None:
            self.finding = recognise.Finding(False, reason="something else replaced its forward")

    def _start(self) -> None:
        self.compiled_calls = CompiledCalls()
        self.short_calls = 0  # of one token for each sequence, which the module's forward ran
        self._short_path: str | None = None  # under which `calls` counts those
        self._premises: Premises | None = None
        self._split: parallel.Split | str | None = None
        self._group = _sharding.GroupMember(self.module)
        _forwards.add(self)

    def __getstate__(self) -> dict[str, Any]:
        calls = self.calls | {"generated": self.calls["generated"] + int(self.compiled_calls)}
        kept = ("module", "policy", "rebound", "reason", "finding")
        return {name: vars(self)[name] for name in kept} | {"calls": calls}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first call examines the module again, since its class may have changed."""
        self.module, self.policy, self.rebound = state["module"], state["policy"], state["rebound"]
        self.calls, self.reason, self.finding = state["calls"], state["reason"], state["finding"]
        self._start()

    def _examine(self, memo: Memo[recognise.Finding] | None = None) -> None:
        forward = self.rebound or type(self.module).forward
        self.finding = recognise.examine(self.module, forward, memo)
        self._premises = Premises(self.module, forward, self.finding.written)

    def _is_stale(self) -> bool:
        return self._premises is None or not self._premises.hold(self.module)

    def refresh(self, memo: Memo[recognise.Finding] | None = None) -> None:
        with _examining.current, autograd.only_modes([]):
            if self._is_stale():
                self._examine(memo)

    def _refresh_with_its_like(self) -> None:
        """What changed for one layer has probably changed for all, and one examination serves."""
        memo: Memo[recognise.Finding] = Memo()
        for forward in _living():
            if type(forward.module).forward is type(self.module).forward:
                forward.refresh(memo)

    def find_split(self) -> None:
        if formula := self.finding.formula:
            self._split = parallel.split_of(children.layers(self.module, formula), formula.layout)

    @property
    def is_tensor_parallel(self) -> bool:
        return self._split is not None

    def install(self) -> None:
        """As a method: torch.compile tells other callables apart by identity, and so all layers."""
        vars(self.module)[_slot(self.module)] = self.__call__

    def remove(self) -> None:
        module, slot = self.module, _slot(self.module)
        _sharding.release_zero3(module)
        if self.rebound is None and slot == "forward":
            del vars(module)[slot]
        else:
            vars(module)[slot] = (self.rebound or type(module).forward).__get__(module)

    def own(self, *args: Any, **kwargs: Any) -> Any:
        forward = liger.without_triton(self.rebound or type(self.module).forward)
        if self.finding.adds_residual and len(args) + len(kwargs) == 1:
            return recognise.without_residual(forward, self.module, *args, *kwargs.values())
        return forward(self.module, *args, **kwargs)

    def why_not_generated(self, training: bool = False) -> str | None:
        """As far as the modules tell. `training` asks as if the model were training."""
        finding = self.finding
        is_training = training or self.module.training
        if finding.formula is None or (is_training and not finding.holds_in_training):
            return finding.reason
        if not torch.compiler.is_compiling():
            self.find_split()
        if isinstance(self._split, str):
            return self._split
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
        x = args[0] if args else next(iter(kwargs.values()), None)
        if not torch.is_grad_enabled() and self._counts_as_short(x):
            return self.own(*args, **kwargs)
        if len(args) + len(kwargs) == 2 and self._adds_residual():
            others = [value for name, value in kwargs.items() if name != "residual"]
            residual = kwargs["residual"] if "residual" in kwargs else args[1]
            return self([*args, *others][0]) + residual
        if len(args) + len(kwargs) != 1 or not isinstance(x, Tensor) or x.dim() == 0:
            return self._untiled("it was not called with just one tensor", args, kwargs)
        if x.is_meta:
            return self.own(*args, **kwargs)
        if _is_exporting():
            self._refuse_if_fp8("it is being exported or traced")
            return self.own(*args, **kwargs)  # such a graph must stand without tilemlp
        if torch.compiler.is_compiling():
            _prepare_for_compiling(str(x.device))
            is_fresh = self._premises is not None and self._premises.hold_when_compiled(self.module)
            y = self._try_generated(x)[0] if is_fresh else None
            return self._choose(x) if y is None else y
        return self._choose(x)

    def _adds_residual(self) -> bool:
        if torch.compiler.is_compiling():
            is_fresh = self._premises is not None and self._premises.hold_when_compiled(self.module)
            return is_fresh and self.finding.adds_residual
        if self._is_stale():
            self._refresh_with_its_like()
        return self.finding.adds_residual

    def _counts_as_short(self, x: object) -> bool:
        """Decoding has nothing to tile, and no time to spare for our checks."""
        if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_nested or self.policy.fp8:
            return False
        shape = x.shape
        is_one_token = len(shape) > 1 and shape[-2] == 1
        if not is_one_token or x.numel() > _MOST_DECODED_SEQUENCES * shape[-1]:
            return False
        if self.module._forward_hooks and "ds_id" in vars(self.module):
            return False  # ZeRO-3 must see the same layers called on a rank with more tokens
        if self._short_path is None:
            self._short_path = (
                "generic" if self._is_stale() or self.why_not_generated() else "generated"
            )
        self.calls[self._short_path] += 1
        self.short_calls += 1
        return True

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
        split, whole, layers = self._split, x, children.layers(module, formula)
        calls = self.compiled_calls.on[str(x.device)] if torch.compiler.is_compiling() else None
        if children.is_adapted(layers):
            y = adapted.run(formula, layers, x, self.policy, calls)
            return (None, y) if isinstance(y, str) else (formula.finish(module, y), "")
        if isinstance(split, parallel.Split):
            if problem := parallel.obstacle(layers, formula.layout):
                return None, problem
            params, order = parallel.local_params(layers), "out_in"
            whole = parallel.whole_input(split, x, layers[-1].weight.device_mesh)
        else:
            params, order = children.params(layers)
        if problem := generated.obstacle([whole, *params], self.policy):
            return None, problem
        inputs = [whole, *params]
        y = generated.run(inputs, formula.activation, formula.layout, order, self.policy, calls)
        if isinstance(split, parallel.Split):
            y = parallel.summed_result(split, y, layers[-1].weight.device_mesh)
        return formula.finish(module, y), ""

    @torch.compiler.disable
    def _choose(self, x: Tensor) -> Tensor:
        if autograd.is_transformed():
            return self._untiled(autograd.TRANSFORMED, (x,), {})
        if x.is_nested:
            return self._untiled("its input is a nested tensor", (x,), {})
        if self._is_stale():
            self._refresh_with_its_like()
        if partitioned := _sharding.zero3_in(self.module):
            _sharding.hold_zero3(partitioned)
        y, reason = self._try_generated(x)
        if y is not None:
            return self._counted("generated", y)

        self._refuse_if_fp8(reason)
        tensors = state.tensors_of(self.module)
        if problem := self.why_not_tiled([x, *tensors]):
            return self._untiled(reason if self.is_tensor_parallel else problem, (x,), {})
        formula, last = self.finding.formula, None
        if formula is not None and self.finding.holds_in_training:
            last = children.last_layer(self.module, formula)
        try:
            y = generic.run(Block(self.own, tensors, self.module, last), x, self.policy)
        except Unrepeatable as refusal:
            y, reason = None, str(refusal)
        if y is None:
            return self._untiled(reason, (x,), {})
        self.reason = reason
        return self._counted("generic", y)

    def _counted(self, path: str, y: Tensor) -> Tensor:
        self.calls[path] += 1
        self._short_path = path
        self._group.gather_before_backward(y)
        return y

    @torch.compiler.disable
    def _untiled(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._refuse_if_fp8(reason)
        generic.warn_untiled(reason)
        self.calls["untiled"] += 1
        self.reason = reason
        return self.own(*args, **kwargs)
