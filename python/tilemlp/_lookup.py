"""A linear layer's weight or bias, quickly.

`getattr` comes to a module's parameters only after the ordinary lookup has raised an exception,
which takes a microsecond. A call of an MLP with adapters reads some twenty.
"""

from typing import Any

from torch import nn


def parameter(layer: nn.Module, name: str) -> Any:
    """The same as `getattr`. A subclass, or the layer's own attribute, may hide its parameter."""
    if type(layer) is nn.Linear and name in layer._parameters and name not in layer.__dict__:
        return layer._parameters[name]
    return getattr(layer, name)
