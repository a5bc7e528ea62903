"""Ten times the tokens should take routed experts about ten times as long."""

from bench import mixture
from bench import results as names
from bench.lineup import Lineup
from bench.problem import Results
from bench.results import Goal

TENFOLD = names.checkpointed("ours, 10x tokens")


class Long(mixture.MixtureProblem):
    """grouped_mm would not fit, so its errors are those that it has on a tenth of the tokens."""

    def __init__(self, short: mixture.MixtureProblem) -> None:
        super().__init__(short.mixture, 10 * short.tokens, short.device)
        self._short = short

    def unpatched_errors(self, exact: Results) -> dict[str, float]:
        return self._short.reference.untiled_errors


make_problem = mixture.MixtureProblem


def enter(lineup: Lineup) -> None:
    entries = mixture.Entries(lineup)
    short = entries.ours(names.AUTO, checkpoint=True)
    lineup.race.enter(TENFOLD, lambda: mixture.Patched(Long(entries.problem), True))
    lineup.aim(Goal(TENFOLD, short, 1 / 10.5, None))
