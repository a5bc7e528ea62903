"""Every peer on one layer, and ours across the range of budgets. The chart draws this suite."""

from functools import partial

from bench import results as names
from bench import rivals
from bench.lineup import Lineup
from bench.ours import Bundle, Fp8Bundle
from bench.policy import KEEP_ALL, Policy
from bench.results import MIB, Goal, checkpointed, within
from bench.shapes import LLAMA_1B, LLAMA_8B, QWEN

OVER_LIGER = {LLAMA_8B: 1.08, LLAMA_1B: 1.28, QWEN: 2.0}


def keeping_all(lineup: Lineup) -> Bundle:
    """What is kept and the workspace together stay within the leanest untiled layer's scratch."""
    bundle = lineup.bundle(Policy(keep=KEEP_ALL))
    room = lineup.least_scratch(names.UNTILED_LAYERS) - bundle.info.saved_bytes
    return lineup.bundle(Policy(keep=KEEP_ALL, budget=room)) if room > 0 else bundle


def checkpointing(lineup: Lineup) -> None:
    for name in (*names.UNTILED_LAYERS, names.LIGER):
        lineup.rival(name, checkpoint=True)
    untiled, liger = tuple(map(checkpointed, names.UNTILED_LAYERS)), checkpointed(names.LIGER)
    in_liger, in_fifth = checkpointed(within(names.LIGER)), checkpointed(within(names.UNTILED, 0.2))
    budgets = {
        in_liger: lineup.race.scratch_of(liger),
        in_fifth: lineup.least_scratch(untiled) // 5,
    }
    for name, budget in budgets.items():
        if budget:
            lineup.patched(name, checkpoint=True, budget=budget)
    lineup.aim(Goal(in_fifth, untiled, 1.02, 0.2))
    if lineup.problem.shape == LLAMA_8B:
        lineup.aim(Goal(in_liger, liger, 1.35))


def curve(lineup: Lineup) -> None:
    """The budgets that only the chart needs."""
    problem = lineup.problem
    if problem.shape == LLAMA_8B:  # the others' open sums alone need more
        lineup.ours_within(names.LIGER, 0.3)
    lineup.ours_within(names.LIGER, 2)
    one_projection = problem.tokens * problem.shape.intermediate * problem.x.itemsize
    lineup.ours("ours, keep half", Policy(keep=one_projection))


def enter(lineup: Lineup) -> None:
    shape = lineup.problem.shape
    for name in rivals.NAMES:
        lineup.rival(name)
    lineup.floor()
    lineup.ours(names.AUTO, Policy())
    lineup.ours(names.LIBRARY, Policy(path="library"))
    lineup.ours_within(names.LIGER, 0.5)
    lineup.ours_within(names.LIGER)
    lineup.ours_within(names.LIGER_4096)
    lineup.race.enter(names.KEEP, partial(keeping_all, lineup))
    lineup.race.enter(names.FP8, partial(lineup.bundle, Policy(), lineup.builds[1], Fp8Bundle))

    lineup.aim(Goal(within(names.LIGER), names.LIGER, OVER_LIGER[shape]))
    if shape == QWEN:
        lineup.aim(Goal(within(names.LIGER_4096), names.LIGER_4096, 1.45))
    if shape == LLAMA_8B:
        lineup.aim(Goal(within(names.LIGER, 0.5), names.LIGER, 1.03, 0.5))
        lineup.aim(Goal(names.AUTO, names.LIGER, 1.05, None, 1.1 * 1024 * MIB))
    lineup.aim(Goal(names.AUTO, names.FLOOR, 1, None))
    lineup.aim(Goal(names.AUTO, names.LIBRARY, 1, None))
    lineup.aim(Goal(names.KEEP, names.UNTILED_LAYERS, 1.02))

    if "checkpoint" not in lineup.skip:
        checkpointing(lineup)
    if "curve" not in lineup.skip:
        curve(lineup)
