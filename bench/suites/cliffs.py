"""No size should make us slower than a tiled peer that has the same scratch."""

from dataclasses import replace

from bench import results as names
from bench.lineup import Lineup
from bench.results import Goal, within
from bench.rivals import liger_has


def enter(lineup: Lineup) -> None:
    rival = names.LIGER if liger_has(lineup.problem.shape) else names.DEEPSPEED
    replace(lineup, skip=[]).rival(rival)
    lineup.ours_within(rival)
    lineup.aim(Goal(within(rival), rival, 1))
