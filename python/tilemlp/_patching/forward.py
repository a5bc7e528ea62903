"""The forward that `patch` puts on an MLP. It chooses a path at each call."""

from typing import Any

import torch
from torch import Tensor

from tilemlp import _sharding
from tilemlp._patching import adapted, children, liger, recognise, replacement
from tilemlp._patching.likeness import Memo
from tilemlp._patching.premises import Premises
from tilemlp._paths import autograd, generated, generic, parallel, state
from tilemlp._paths.tiles import Block
from tilemlp._paths.watch import Unrepeatable

_MOST_DECODED_SEQUENCES = 64


class Forward(replacement.Replacement):
    def _start(self) -> None:
        super()._start()
        self._short_path: str | None = None  # under which `calls` counts the short calls
        self._split: parallel.Split | str | None = None

    def _examine(self, memo: Memo[recognise.Finding] | None = None) -> None:
        self.finding = recognise.examine(self.module, self.original, memo)
        self._premises = Premises(self.module, self.original, self.finding.written)

    def prepare(self, device: str) -> None:
        super().prepare(device)
        if formula := self.finding.formula:
            self._split = parallel.split_of(children.layers(self.module, formula), formula.layout)

    @property
    def is_tensor_parallel(self) -> bool:
        return self._split is not None

    def own(self, *args: Any, **kwargs: Any) -> Any:
        forward = liger.without_triton(self.original)
        if self.finding.adds_residual and len(args) + len(kwargs) == 1:
            return recognise.without_residual(forward, self.module, *args, *kwargs.values())
        return forward(self.module, *args, **kwargs)

    def why_not_generated(self, training: bool = False) -> str | None:
        """As far as the modules tell. `training` asks as if the model were training."""
        found = self._layers(training)
        return found if isinstance(found, str) else None

    def _layers(self, training: bool = False) -> list[Any] | str:
        """The linear layers that the kernels can stand in for, or why they cannot."""
        module, finding, formula = self.module, self.finding, self.finding.formula
        if formula is None or (not finding.holds_in_training and (training or module.training)):
            return finding.reason
        layers = children.layers(module, formula)
        if not torch.compiler.is_compiling():
            self._split = parallel.split_of(layers, formula.layout)
        if isinstance(self._split, str):
            return self._split
        return children.obstacle(module, formula, layers, training) or layers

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
        if replacement.is_exporting():
            self._refuse_if_fp8("it is being exported or traced")
            return self.own(*args, **kwargs)  # such a graph must stand without tilemlp
        if torch.compiler.is_compiling():
            replacement.prepare_for_compiling(str(x.device))
            y = self._try_generated(x)[0] if self._is_fresh_when_compiled() else None
            return self._choose(x) if y is None else y
        return self._choose(x)

    def _adds_residual(self) -> bool:
        if torch.compiler.is_compiling():
            return self._is_fresh_when_compiled() and self.finding.adds_residual
        if self._is_stale():
            self._refresh_with_its_like()
        return self.finding.adds_residual

    def _counts_as_short(self, x: Any) -> bool:
        """Decoding has nothing to tile, and no time to spare for our checks."""
        if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_nested or self.policy.fp8:
            return False
        shape = x.shape
        is_one_token = len(shape) > 1 and shape[-2] == 1
        if not is_one_token or x.numel() > _MOST_DECODED_SEQUENCES * shape[-1]:
            return False
        if autograd.is_inside_a_function():
            return False  # a checkpoint's two runs must take the same path, to draw the same masks
        if self.module._forward_hooks and "ds_id" in vars(self.module):
            return False  # ZeRO-3 must see the same layers called on a rank with more tokens
        if self._short_path is None:
            self._short_path = (
                "generic" if self._is_stale() or self.why_not_generated() else "generated"
            )
        self.calls[self._short_path] += 1
        self.short_calls += 1
        return True

    def _try_generated(self, x: Tensor) -> tuple[Tensor | None, str]:
        """The result, or why there is none."""
        module, formula, layers = self.module, self.finding.formula, self._layers()
        if isinstance(layers, str):
            return None, layers
        assert formula is not None
        split, whole = self._split, x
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
        inputs = [whole, *params]
        if problem := generated.obstacle(inputs, self.policy):
            return None, problem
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
        self._short_path = path
        return super()._counted(path, y)
