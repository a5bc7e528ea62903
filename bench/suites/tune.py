"""For work on the kernels: each given library under each given policy, beside the bare products."""

from functools import partial

from bench.lineup import Lineup


def enter(lineup: Lineup) -> None:
    lineup.floor()
    for build in lineup.builds:
        for text, policy in lineup.policies.items():
            name = f"{build.label} {text}" if len(lineup.builds) > 1 else f"ours {text}"
            lineup.race.enter(name, partial(lineup.bundle, policy, build))
