"""The races that we lose or barely win: the library path, narrow layers and short calls.

Ours goes through `patch`, except where it adds to the gradients, which only the C API does.
"""

from functools import partial
from typing import Any

from bench import results as names
from bench.adding import AddingBundle, PlainCublasLt
from bench.floor import Floor
from bench.forced import PatchedOnLibrary
from bench.lineup import Lineup
from bench.policy import KEEP_ALL, Policy
from bench.results import MIB, Goal
from bench.shapes import GPT2, LLAMA_1B, LLAMA_8B, QWEN

SHORT_CALL = 4096  # tokens, at most
PATCHED, PATCHED_KEEP = "patched", "patched, keep all"


def on_library(lineup: Lineup, name: str, **options: Any) -> None:
    if "patch" not in lineup.skip:
        lineup.race.enter(name, partial(PatchedOnLibrary, lineup.problem, **options))


def wide_layer(lineup: Lineup) -> None:
    lineup.rival(names.LIGER)
    in_liger = f"{names.LIBRARY} in Liger's scratch"
    if scratch := lineup.race.scratch_of(names.LIGER):
        on_library(lineup, in_liger, budget=scratch)
    on_library(lineup, names.LIBRARY)
    lineup.aim(Goal(in_liger, names.LIGER, 1))
    lineup.aim(Goal(names.LIBRARY, names.LIGER, None, 1.5))

    lineup.rival(names.QUACK)
    lineup.patched(PATCHED_KEEP, keep="all")
    lineup.aim(Goal(PATCHED_KEEP, names.QUACK, 1.02, None))


def small_budgets(lineup: Lineup) -> None:
    library, patched = f"{names.LIBRARY} in 150 MiB", f"{PATCHED} in 75 MiB"
    lineup.rival(names.DEEPSPEED)
    on_library(lineup, library, budget=150 * MIB)
    lineup.aim(Goal(library, names.DEEPSPEED, 1.15, None, 150 * MIB))

    lineup.patched(PATCHED)
    lineup.patched(patched, budget=75 * MIB)
    lineup.aim(Goal(patched, PATCHED, 0.88, None, 75 * MIB))


def biased_layer(lineup: Lineup) -> None:
    library = f"{names.LIBRARY}, keep all"
    lineup.rival(names.COMPILED)
    on_library(lineup, library, keep="all")
    lineup.patched(PATCHED_KEEP, keep="all")
    lineup.aim(Goal(library, names.COMPILED, 0.95, None))
    lineup.aim(Goal(PATCHED_KEEP, names.COMPILED, 1.10, None))


def adding_trainer(lineup: Lineup) -> None:
    def ours(path: str) -> AddingBundle:
        policy = Policy(keep=KEEP_ALL, path=path)
        return AddingBundle(lineup.problem, lineup.builds[0].context(), policy)

    plain = "plain cuBLASLt, adding"
    lineup.race.enter(plain, partial(PlainCublasLt, lineup.problem))
    for path, goal in (("library", 0.95), ("fused", 1.10)):
        name = f"ours, {path} path, keep all, adding"
        lineup.race.enter(name, partial(ours, path))
        lineup.aim(Goal(name, plain, goal, None))


def narrow_layer(lineup: Lineup) -> None:
    floor, fp8 = "9 bare products", f"{PATCHED}, FP8"
    lineup.race.enter(floor, partial(Floor, lineup.problem, tiled=False))
    lineup.patched(PATCHED_KEEP, keep="all")
    lineup.aim(Goal(PATCHED_KEEP, floor, 0.93, None))

    lineup.patched(PATCHED)
    lineup.patched(fp8, compute="fp8")
    lineup.aim(Goal(fp8, PATCHED, 1.65, None))


def short_call(lineup: Lineup) -> None:
    lineup.rival(names.UNTILED)
    lineup.patched(PATCHED_KEEP, keep="all")
    lineup.aim(Goal(PATCHED_KEEP, names.UNTILED, 1, None))


def enter(lineup: Lineup) -> None:
    races = {LLAMA_8B: wide_layer, LLAMA_1B: small_budgets, GPT2: biased_layer, QWEN: narrow_layer}
    if lineup.problem.tokens <= SHORT_CALL:
        races |= {LLAMA_1B: short_call, GPT2: adding_trainer}
    races[lineup.problem.shape](lineup)
