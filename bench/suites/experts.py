"""Routed experts through `patch`, beside SonicMoE and transformers' grouped_mm."""

from bench import mixture, shapes
from bench import results as names
from bench.lineup import Lineup
from bench.mixture import COMPILED, GROUPED, SONIC
from bench.results import Goal

FEW_TOKENS = 4096  # where SonicMoE is bound by Python

make_problem = mixture.MixtureProblem


def enter(lineup: Lineup) -> None:
    entries = mixture.Entries(lineup)
    entries.floor()
    if lineup.problem.tokens <= FEW_TOKENS:
        lineup.aim(Goal(entries.ours(names.KEEP, keep="all"), entries.rival(COMPILED), 1.2, None))
        return

    ours = entries.ours(names.AUTO, checkpoint=True)
    lineup.aim(Goal(ours, entries.rival(SONIC, checkpoint=True), 1.15, 1 / 3))
    lineup.aim(Goal(ours, entries.rival(COMPILED, checkpoint=True), 1))
    if lineup.problem.shape == shapes.QWEN3_MOE:
        lineup.aim(Goal(entries.ours(names.KEEP, keep="all"), entries.rival(SONIC), 1.02, None))
        entries.rival(COMPILED)
        entries.rival(GROUPED, checkpoint=True)
