"""Ten times the tokens should take about ten times as long, in the same scratch."""

from bench import results as names
from bench.lineup import Lineup
from bench.ours import Bundle
from bench.policy import Policy
from bench.problem import Problem
from bench.results import Goal

TENFOLD = "ours, 10x tokens"


def enter(lineup: Lineup) -> None:
    short = lineup.problem
    long = Problem(short.shape, 10 * short.tokens, short.device)
    lineup.ours(names.AUTO, Policy())
    same_scratch = Policy(budget=lineup.race.scratch_of(names.AUTO) or 0)
    lineup.race.enter(TENFOLD, lambda: Bundle(long, lineup.builds[0].context(), same_scratch))
    lineup.aim(Goal(TENFOLD, names.AUTO, 1 / 10.5))
