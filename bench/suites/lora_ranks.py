"""Adapters of other ranks than 16."""

from bench import adapters
from bench.lineup import Lineup

make_problem = adapters.Frozen


def enter(lineup: Lineup) -> None:
    for rank in (8, 64, 128):
        adapters.enter_against_compiled(lineup, rank)
