"""The ratios that the project holds itself to."""

from collections.abc import Iterator
from dataclasses import dataclass

from bench import results as names
from bench.results import MIB, Heat, checkpointed, within
from bench.shapes import LLAMA_1B, LLAMA_8B, QWEN

# Our error, as a multiple of the untiled layer's.
ERROR_RATIO = 1.1

FP8_ERROR = 0.12
FP8_BUDGET = 1024 * MIB


@dataclass
class Goal:
    """`ours` is at least `speedup` times as fast as `rival`."""

    ours: str
    rival: str
    speedup: float
    scratch_share: float | None = 1  # of the rival's scratch, at most
    scratch_bytes: float | None = None


def headline(heat: Heat) -> Iterator[Goal]:
    over_liger = {LLAMA_8B.name: 1.18, LLAMA_1B.name: 1.28, QWEN.name: 2.0}
    yield Goal(within(names.LIGER), names.LIGER, over_liger[heat.shape])
    if heat.shape == QWEN.name:
        yield Goal(within(names.LIGER_4096), names.LIGER_4096, 1.45)
    if heat.shape == LLAMA_8B.name:
        yield Goal(within(names.LIGER, 0.5), names.LIGER, 1.12, 0.5)
        yield Goal(names.AUTO, names.LIGER, 1.14, None, 1.1 * 1024 * MIB)
        yield Goal(checkpointed(within(names.LIGER)), checkpointed(names.LIGER), 1.45)
    yield Goal(names.AUTO, names.FLOOR, 1, None)
    yield Goal(names.AUTO, names.LIBRARY, 1, None)
    yield Goal(names.KEEP, heat.fastest(names.UNTILED_LAYERS), 1.02)
    untiled = heat.fastest(tuple(map(checkpointed, names.UNTILED_LAYERS)))
    yield Goal(checkpointed(within(names.UNTILED, 0.2)), untiled, 1.02, 0.2)


def fp8(heat: Heat) -> Iterator[Goal]:
    if heat.shape == LLAMA_8B.name:
        yield Goal(names.FP8_IN_BUDGET, names.AUTO, 1.5, None, FP8_BUDGET)
    yield Goal(names.FP8, names.AUTO, 1, None)
    yield Goal(names.FP8_IN_BUDGET, heat.fastest(names.UNTILED_LAYERS), 1, None, FP8_BUDGET)


def goals_of(heat: Heat) -> list[Goal]:
    if heat.suite == "headline":
        return list(headline(heat))
    if heat.suite == "fp8":
        return list(fp8(heat))
    if heat.suite == "cliffs":
        rival = names.LIGER if names.LIGER in heat.entries else names.DEEPSPEED
        return [Goal(within(rival), rival, 1)]
    if heat.suite == "tenfold":  # about ten times as long, in the same scratch
        return [Goal(names.TENFOLD, names.AUTO, 1 / 10.5)]
    if heat.suite == "cpu":
        return [Goal(names.AUTO, names.FLOOR, 1 / 1.15, None)]
    return []
