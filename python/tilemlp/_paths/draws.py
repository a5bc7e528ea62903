"""Random numbers from Python or NumPy, which no operator shows and no replay would repeat."""

import pickle
import random
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from tilemlp._paths import state

DRAWS = "draws random numbers from Python or NumPy"


def _generators_of(value: Any) -> list[Any]:
    """The shared ones count only for code that names them, since other threads draw too."""
    numpy = sys.modules.get("numpy.random")
    if isinstance(value, FunctionType):
        shared = [random.random, *([numpy.random] if numpy else [])]
        named = shared if "random" in value.__code__.co_names else []
        return [generator for one in named for generator in _generators_of(one)]
    value = getattr(value, "__self__", value) if callable(value) else value
    if numpy and isinstance(value, numpy.Generator | numpy.RandomState):
        return [value._bit_generator]
    has_state = isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    return [value] if has_state else []


def _state(generator: Any) -> bytes:
    is_pythons = isinstance(generator, random.Random)
    return pickle.dumps(generator.getstate() if is_pythons else generator.state)


class Draws:
    """The present states of the generators that these functions and objects can reach."""

    def __init__(self, values: Iterable[Any]) -> None:
        found = {one for value, _ in state.reach(values) for one in _generators_of(value)}
        self._states = {generator: _state(generator) for generator in found}

    def have_happened(self) -> bool:
        return any(_state(generator) != old for generator, old in self._states.items())

    def undo(self) -> None:
        for generator, old in self._states.items():
            if isinstance(generator, random.Random):
                generator.setstate(pickle.loads(old))
            else:
                generator.state = pickle.loads(old)
