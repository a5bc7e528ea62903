"""Our FP8 step, casts included, beside bf16 and beside FP8 products whose casts are free."""

from functools import partial

from bench import results as names
from bench.floor import Fp8Floor
from bench.lineup import Build, Lineup
from bench.ours import Fp8Bundle
from bench.policy import KEEP_ALL, Policy
from bench.results import MIB, Goal
from bench.shapes import LLAMA_8B

BUDGET = 1024 * MIB
IN_BUDGET = f"{names.FP8} in 1 GiB"


def enter(lineup: Lineup) -> None:
    _, own, *variants = lineup.builds

    def ours(name: str, build: Build, policy: Policy) -> None:
        lineup.race.enter(name, partial(lineup.bundle, policy, build, Fp8Bundle))

    for name in () if "untiled" in lineup.skip else names.UNTILED_LAYERS:
        lineup.rival(name)
    lineup.race.enter("bare FP8 products", partial(Fp8Floor, lineup.problem, fast_sums=False))
    lineup.race.enter(names.FP8_FAST_FLOOR, partial(Fp8Floor, lineup.problem, fast_sums=True))
    lineup.ours(names.AUTO, Policy())
    ours(names.FP8, own, Policy())
    ours(IN_BUDGET, own, Policy(budget=BUDGET))
    ours(f"{names.FP8}, keep all", own, Policy(keep=KEEP_ALL))
    for text, policy in lineup.policies.items():
        if policy != Policy():
            ours(f"{names.FP8} {text}", own, policy)
        for variant in variants:
            ours(f"{variant.label} {text}", variant, policy)

    if lineup.problem.shape == LLAMA_8B:
        lineup.aim(Goal(IN_BUDGET, names.AUTO, 1.5, None, BUDGET))
    lineup.aim(Goal(names.FP8, names.AUTO, 1, None))
    lineup.aim(Goal(IN_BUDGET, names.UNTILED_LAYERS, 1, None, BUDGET))
