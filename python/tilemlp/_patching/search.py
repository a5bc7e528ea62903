"""Walks a model: which of its modules get our forward, and why the others that might do not."""

import itertools
import re

from torch import nn
from torch.jit import ScriptModule

from tilemlp._patching import recognise, structure
from tilemlp._patching.experts import stack
from tilemlp._patching.experts.forward import ExpertsForward
from tilemlp._patching.forward import Forward
from tilemlp._patching.likeness import Memo
from tilemlp._patching.replacement import Replacement, installed
from tilemlp._policy import Policy

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)  # which have no forward
_MIXER = re.compile(r"(attention|attn|mamba|mixer)(\.|$)", re.IGNORECASE)


def _is_routed(name: str, module: nn.Module) -> bool:
    last = name.rpartition(".")[2]
    named = last.endswith("experts") or type(module).__name__.endswith("Experts")
    return (named and "shared" not in last) or stack.is_held_by(module)


def _mixes_tokens(name: str, module: nn.Module) -> bool:
    """Attention and its like, whose sizes may fit an MLP's by chance."""
    return _MIXER.search(f"{name}.{type(module).__name__}") is not None


def _join(name: str, child: str) -> str:
    return f"{name}.{child}" if name and child else name or child


class Search:
    """Nothing is installed yet: `forwards` holds what would be, and `skipped` the reasons."""

    def __init__(self, model: nn.Module, policy: Policy) -> None:
        self.forwards: dict[str, Replacement] = {}
        self.skipped: dict[str, str] = {}
        self._policy = policy
        self._memo: Memo[recognise.Finding] = Memo()
        self._visited: dict[nn.Module, bool] = {}
        self._visit("", model)

    def _visit(self, name: str, module: nn.Module) -> bool:
        """Whether it, or something in it, is in `forwards` or `skipped`."""
        if module not in self._visited:
            self._visited[module] = False
            self._visited[module] = self._place(name, module)
        return self._visited[module]

    def _place(self, name: str, module: nn.Module) -> bool:
        """An MLP's linear layers may lie deeper than its children, but only if no MLP does."""
        if _is_routed(name, module):
            return self._place_experts(name, module)
        if isinstance(module, ScriptModule):
            has_layers = len(structure.all_linears(module)) > 1
            return has_layers and self._skip(name, "it is compiled by TorchScript")
        shapes = structure.direct(module)
        forward = self._examine(module) if shapes else None
        if forward and forward.finding.token_wise:
            return self._take(name, forward)

        found = [
            self._visit(_join(name, child_name), child)
            for child_name, child in module.named_children()
            if structure.linear_sizes(child) is None or _is_routed(child_name, child)
        ]
        is_named = structure.is_named_like_an_mlp(module)
        if not any(found) and not shapes and structure.nested(module):
            forward = self._examine(module)
            if forward and forward.finding.token_wise and (is_named or forward.finding.formula):
                return self._take(name, forward)
        if earlier := installed(module):  # what it found no longer holds
            earlier.remove()

        if any(found) or isinstance(module, _CONTAINERS):
            return any(found)
        widens = any(shape.units > shape.hidden for shape in shapes[:1])
        count = len(structure.all_linears(module))
        has_mixer = any(_mixes_tokens(*child) for child in module.named_children())
        is_alone = widens and count <= 3 and not has_mixer
        if count == 1:  # half of an MLP at most, so its parent has the say
            return False
        if is_named or (is_alone and not _mixes_tokens(name, module)):
            return self._skip(name, forward.finding.reason if forward else recognise.NOT_AN_MLP)
        return self._skip_loose_mlp(name, module)

    def _place_experts(self, name: str, module: nn.Module) -> bool:
        # PEFT wraps the module once for each weight that it adapts.
        while (inner := module._modules.get("base_layer")) is not None:
            name, module = _join(name, "base_layer"), inner
        forward = ExpertsForward(module, self._policy, self._memo)
        problem = forward.why_never_generated()
        if problem is None:
            return self._take(name, forward)
        if earlier := installed(module):
            earlier.remove()
        return self._skip(name, problem)

    def _examine(self, module: nn.Module) -> Forward | None:
        if isinstance(module, _CONTAINERS):
            return None
        return Forward(module, self._policy, self._memo)

    def _take(self, name: str, forward: Replacement) -> bool:
        self.forwards[name] = forward
        return True

    def _skip(self, name: str, reason: str) -> bool:
        self.skipped[name] = reason
        return True

    def _skip_loose_mlp(self, name: str, module: nn.Module) -> bool:
        """Looks for a layer that widens and a next that narrows again, as in BERT and OPT."""
        layers = structure.all_linears(module).items()
        for (up, (hidden, units)), (down, sizes) in itertools.pairwise(layers):
            owner = up.rpartition(".")[0]
            widens = sizes == (units, hidden) and units > hidden
            if widens and not _mixes_tokens(_join(name, owner), module.get_submodule(owner)):
                return self._skip(
                    _join(name, owner),
                    f"the MLP is not a module of its own: {type(module).__name__} calls {up} and "
                    f"{down} among other things; wrap those calls in tilemlp.tiled",
                )
        return False
