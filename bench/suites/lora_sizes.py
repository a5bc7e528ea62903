"""Adapters on narrower layers, and on few tokens."""

from bench import adapters
from bench.lineup import Lineup

make_problem = adapters.Frozen


def enter(lineup: Lineup) -> None:
    adapters.enter_against_compiled(lineup, adapters.RANK)
