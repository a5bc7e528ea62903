"""What PyTorch, and then checkpointing, add to a step through the C API."""

from bench.lineup import Lineup
from bench.policy import Policy
from bench.results import Goal, checkpointed

C_API, PATCHED = "C API", "patched"


def enter(lineup: Lineup) -> None:
    lineup.ours(C_API, Policy())
    lineup.patched(PATCHED)
    lineup.patched(checkpointed(PATCHED), checkpoint=True)
    lineup.aim(Goal(PATCHED, C_API, 1 / 1.02, None))
    lineup.aim(Goal(checkpointed(PATCHED), PATCHED, 1 / 1.02, None))
