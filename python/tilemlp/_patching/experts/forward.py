"""The forward that `patch` puts on a module of experts. There is no generic path for those."""

from typing import Any

import torch
from torch import Tensor

from tilemlp._patching import children, replacement
from tilemlp._patching.experts import examine, stack
from tilemlp._patching.experts.examine import RoutedFormula
from tilemlp._patching.likeness import Memo
from tilemlp._patching.premises import Premises
from tilemlp._patching.recognise import Finding
from tilemlp._paths import autograd, generated, routed

# PEFT adds this child before each call, and removes it again. It only changes a weight's values.
_COMES_AND_GOES = {(stack.PARAMETRIZATIONS,), ("_modules",)}


class ExpertsForward(replacement.Replacement):
    def _examine(self, memo: Memo[Finding] | None = None) -> None:
        self.finding = examine.examine(self.module, self.original, memo)
        self._premises = Premises(self.module, examine.code_of(self.original), _COMES_AND_GOES)

    @property
    def formula(self) -> RoutedFormula | None:
        formula = self.finding.formula
        return formula if isinstance(formula, RoutedFormula) else None

    def why_never_generated(self) -> str | None:
        """As far as can be told before a call."""
        if self.policy.fp8:
            return "routed experts have no FP8 kernels"
        if self.formula is None:
            return self.finding.reason
        return generated.stored_obstacle(self.module.parameters())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()), None)
        if not isinstance(x, Tensor) or x.is_meta or replacement.is_exporting():
            return self.own(*args, **kwargs)
        if torch.compiler.is_compiling():
            replacement.prepare_for_compiling(str(x.device))
            if self._is_fresh_when_compiled():
                y = self._try_generated(args, kwargs, self.compiled_calls.on[str(x.device)])
                if not isinstance(y, str):
                    return y
        return self._choose(args, kwargs)

    @torch.compiler.disable
    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if autograd.is_transformed():
            return self._untiled(autograd.TRANSFORMED, args, kwargs)
        if self._is_stale():
            self._refresh_with_its_like()
        y = self._try_generated(args, kwargs, None)
        return (
            self._untiled(y, args, kwargs) if isinstance(y, str) else self._counted("generated", y)
        )

    def _try_generated(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], compiled_calls: Tensor | None
    ) -> Tensor | str:
        """The result, or why there is none."""
        module, formula = self.module, self.formula
        if formula is None:
            return self.finding.reason
        given: list[Any] = [*args, *[kwargs.get(name) for name in formula.arguments[len(args) :]]]
        if len(args) + len(kwargs) != 3 or not all(isinstance(one, Tensor) for one in given):
            return "it was not called with just the tokens, and a routing's indices and weights"
        x, index, weights = given
        if x.is_nested or x.dim() != 2:
            return "its input is not one row for each token"
        if problem := children.hook_obstacle(self._skipped()):
            return problem
        matrices = [getattr(module, name) for name in formula.linears]
        biases = [getattr(module, name) if name else None for name in formula.biases]
        inputs = [x, *generated.with_biases(matrices, biases, formula.weight_order)]
        if problem := generated.obstacle(inputs, self.policy):
            return problem
        if problem := routed.routing_obstacle(x, index, weights):
            return problem
        form = formula.activation, formula.layout, formula.weight_order
        return routed.run(inputs, index, weights, form, self.policy, compiled_calls).to(x.dtype)

    def _skipped(self) -> list[tuple[str, torch.nn.Module]]:
        """The parts that the kernels stand in for."""
        return [
            pair
            for name, child in self.module._modules.items()
            if child is not None and name != stack.PARAMETRIZATIONS
            for pair in child.named_modules(prefix=name)
        ]
