"""A frozen layer with a LoRA adapter of rank 16 on each projection."""

from functools import partial

from bench import adapters
from bench.adapters import AXOLOTL, COMPILED_PEFT, KEEP, PEFT, enter_ours, enter_rival
from bench.lineup import Lineup
from bench.results import LIGER, MIB, Goal, checkpointed

FROZEN = "patched, no adapters"
PATCHED = "patched"
NF4 = "patched, NF4"
DROPOUT = "patched, dropout 0.05"
FP8 = "patched, FP8"

make_problem = adapters.Frozen


def enter(lineup: Lineup) -> None:
    frozen = lineup.problem
    assert isinstance(frozen, adapters.Frozen)
    lora = frozen.adapted()
    enter_ours(lineup, frozen, FROZEN)
    enter_ours(lineup, lora, PATCHED)
    enter_ours(lineup, lora, checkpointed(PATCHED), checkpointed=True)
    enter_ours(lineup, lora, KEEP, keep="all")
    enter_ours(lineup, frozen.adapted(nf4=True), NF4)
    dropping = frozen.adapted(rate=0.05)
    lineup.race.enter(DROPOUT, partial(adapters.PatchedWithDropout, dropping, False))
    enter_ours(lineup, lora, FP8, compute="fp8")
    for rival in (PEFT, COMPILED_PEFT, AXOLOTL, LIGER):
        enter_rival(lineup, lora, rival)
    enter_rival(lineup, lora, AXOLOTL, checkpointed(AXOLOTL), checkpointed=True)

    for name in (PATCHED, checkpointed(PATCHED)):
        lineup.aim(Goal(name, FROZEN, 1 / 1.10, None, 400 * MIB))
    lineup.aim(Goal(checkpointed(PATCHED), checkpointed(AXOLOTL), 1.3, 1 / 7))
    lineup.aim(Goal(KEEP, (AXOLOTL, COMPILED_PEFT), 1.10, None))
    lineup.aim(Goal(NF4, PATCHED, 1 / 1.05, None))
    lineup.aim(Goal(DROPOUT, PATCHED, 1 / 1.10, None))
    lineup.aim(Goal(FP8, PATCHED, 1.6, None))
