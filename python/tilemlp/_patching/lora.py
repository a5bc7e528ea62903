"""Reads PEFT's LoRA layers: the layer that one wraps, and the adapter that it would add now."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from tilemlp import _lookup, _sharding
from tilemlp._patching import origin

MAX_RANK = 256

_FORWARDS = ("peft.tuners.lora.layer.Linear.forward", "peft.tuners.lora.bnb.Linear4bit.forward")
_LINEAR_FORWARD = nn.Linear.forward


class Adapter(NamedTuple):
    a: Any  # a linear layer, which FSDP may have wrapped
    b: Any
    dropout: Any
    scale: float
    active: list[str]  # its name, and those of any other adapters that are on

    @property
    def rank(self) -> int:
        return self.a.out_features

    def rate(self, training: bool = False) -> float:
        """Of its dropout. `training` asks as if that were on."""
        is_on = isinstance(self.dropout, nn.Dropout) and (training or self.dropout.training)
        return float(self.dropout.p) if is_on else 0.0

    def factors(self, x: Tensor) -> list[Tensor]:
        return [_sharding.weight_of(self.a, x), _sharding.weight_of(self.b, x)]


def is_lora(layer: nn.Module) -> bool:
    return "lora_A" in layer._modules and origin.of_forward(layer) in _FORWARDS


def base_of(layer: Any) -> Any:
    return layer._modules["base_layer"] if is_lora(layer) else layer


def adapter_of(layer: Any) -> Adapter | None:
    """The first, which is the only one unless `obstacle` says otherwise."""
    if not is_lora(layer) or layer.disable_adapters or layer.merged:
        return None
    tables = layer._modules  # as attributes, they would take several times as long to find
    a, b, dropouts = tables["lora_A"], tables["lora_B"], tables["lora_dropout"]
    active = [name for name in layer.active_adapters if name in a]
    if not active:
        return None
    name = active[0]
    return Adapter(a[name], b[name], dropouts[name], layer.scaling[name], active)


def unmerge_if_disabled(layer: Any) -> None:
    """As the layer's own forward would."""
    if is_lora(layer) and layer.disable_adapters and layer.merged:
        layer.unmerge()


def obstacle(layer: Any, adapter: Adapter, training: bool) -> str | None:
    """What the layer has that is more than this one plain adapter."""
    names = adapter.active
    if len(names) > 1:
        return f"{len(names)} active adapters"
    if layer.use_dora.get(names[0]):
        return "a DoRA adapter"
    if names[0] in getattr(layer, "lora_variant", ()):
        return f"an adapter of the kind {type(layer.lora_variant[names[0]]).__name__}"
    for factor in (_sharding.unwrapped(adapter.a), _sharding.unwrapped(adapter.b)):
        if type(factor).forward is not _LINEAR_FORWARD:
            return f"an adapter with a {type(factor).__name__} for a factor"
        if _lookup.parameter(factor, "bias") is not None:
            return "an adapter with a bias"
    if type(adapter.dropout) not in (nn.Dropout, nn.Identity):
        return f"an adapter with a {type(adapter.dropout).__name__} for its dropout"
    if adapter.rate(training) >= 1:
        return "an adapter that drops every input"
    if not isinstance(adapter.scale, (int, float)):
        return f"an adapter with a {type(adapter.scale).__name__} for its scale"
    if adapter.rank > MAX_RANK:
        return f"an adapter of rank {adapter.rank}, and the kernels stop at {MAX_RANK}"
    return None
