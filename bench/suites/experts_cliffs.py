"""From a few wide experts to many narrow ones, we should beat compiled grouped_mm."""

from bench import mixture
from bench import results as names
from bench.lineup import Lineup
from bench.results import Goal

make_problem = mixture.MixtureProblem


def enter(lineup: Lineup) -> None:
    entries = mixture.Entries(lineup)
    entries.floor()
    ours = entries.ours(names.AUTO, checkpoint=True)
    lineup.aim(Goal(ours, entries.rival(mixture.COMPILED, checkpoint=True), 1))
