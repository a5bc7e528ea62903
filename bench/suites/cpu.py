"""The cpu target beside its own BLAS calls."""

from bench import results as names
from bench.floor import Floor, sgemm_of
from bench.lineup import Lineup
from bench.policy import Policy
from bench.results import Goal


def enter(lineup: Lineup) -> None:
    lineup.ours(names.AUTO, Policy())
    lineup.race.enter(
        names.FLOOR,
        lambda: Floor(lineup.problem, sgemm_of(lineup.builds[0].context().library.dll)),
    )
    lineup.aim(Goal(names.AUTO, names.FLOOR, 1 / 1.15, None))
