"""Who races whom. Each suite enters its contenders in a race on one problem."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tilemlp import _capi as capi

from bench import results as names
from bench.floor import Floor, Fp8Floor, sgemm_of
from bench.goals import FP8_BUDGET
from bench.ours import Bundle, Fp8Bundle, Patched
from bench.policy import KEEP_ALL, Policy
from bench.problem import Problem
from bench.race import Race
from bench.results import checkpointed, within
from bench.rivals import FORWARDS, Autograd, liger_has
from bench.shapes import LLAMA_8B

OPTIONAL_RIVALS = {names.COMPILED: "compile", names.DEEPSPEED: "deepspeed"}


class Build:
    """A library that may still be building, so that rivals warm up meanwhile."""

    def __init__(self, label: str, library: Future[Path]) -> None:
        self.label, self.library = label, library
        self._context: capi.Context | None = None

    def context(self) -> capi.Context:
        if self._context is None:
            path = self.library.result()
            name = path.name.removeprefix("lib").partition(".")[0]
            self._context = capi.Context(capi.Library(path, name))
        return self._context


@dataclass
class Lineup:
    race: Race
    builds: list[Build]  # one; in `tune`, any; in `fp8`, the bf16 bundle and then the FP8 ones
    skip: list[str]
    policies: dict[str, Policy]

    @property
    def problem(self) -> Problem:
        return self.race.problem

    def rival(self, name: str, checkpoint: bool = False) -> None:
        if OPTIONAL_RIVALS.get(name) not in self.skip:
            self.race.enter(
                checkpointed(name) if checkpoint else name,
                lambda: Autograd(self.problem, FORWARDS[name](self.problem), checkpoint),
            )

    def bundle(self, policy: Policy, build: Build | None = None) -> Bundle:
        context = (build or self.builds[0]).context()
        return Bundle(self.problem, context, policy, checked="check" not in self.skip)

    def ours(self, name: str, policy: Policy) -> None:
        self.race.enter(name, lambda: self.bundle(policy))

    def ours_within(self, rival: str, share: float = 1) -> None:
        if scratch := self.race.scratch_of(rival):
            self.ours(within(rival, share), Policy(budget=int(scratch * share)))

    def floor(self) -> None:
        self.race.enter(names.FLOOR, lambda: Floor(self.problem))

    def least_scratch(self, rivals: list[str]) -> int:
        return min(filter(None, map(self.race.scratch_of, rivals)), default=0)


def keeping_all(lineup: Lineup) -> Bundle:
    """What is kept and the workspace together stay within the leanest untiled layer's scratch."""
    bundle = lineup.bundle(Policy(keep=KEEP_ALL))
    room = lineup.least_scratch(list(names.UNTILED_LAYERS)) - bundle.info.saved_bytes
    return lineup.bundle(Policy(keep=KEEP_ALL, budget=room)) if room > 0 else bundle


def checkpointing(lineup: Lineup) -> None:
    for name in (*names.UNTILED_LAYERS, names.LIGER):
        lineup.rival(name, checkpoint=True)
    untiled = lineup.least_scratch([checkpointed(name) for name in names.UNTILED_LAYERS])
    budgets = {
        within(names.LIGER): lineup.race.scratch_of(checkpointed(names.LIGER)),
        within(names.UNTILED, 0.2): untiled // 5,
    }
    for name, budget in budgets.items():
        if budget and "patch" not in lineup.skip:
            lineup.race.enter(checkpointed(name), partial(Patched, lineup.problem, budget))


def headline(lineup: Lineup) -> None:
    for name in FORWARDS:
        lineup.rival(name)
    if "checkpoint" not in lineup.skip:
        checkpointing(lineup)
    lineup.floor()
    lineup.ours(names.AUTO, Policy())
    lineup.ours(names.LIBRARY, Policy(path="library"))
    lineup.ours_within(names.LIGER, 0.5)
    lineup.ours_within(names.LIGER)
    lineup.ours_within(names.LIGER_4096)
    lineup.race.enter(names.KEEP, lambda: keeping_all(lineup))
    if "curve" not in lineup.skip:
        if lineup.problem.shape == LLAMA_8B:  # the others' open sums alone need more
            lineup.ours_within(names.LIGER, 0.25)
        lineup.ours_within(names.LIGER, 2)
        problem = lineup.problem
        one_projection = problem.tokens * problem.shape.intermediate * problem.x.itemsize
        lineup.ours("ours, keep half", Policy(keep=one_projection))


def tenfold(lineup: Lineup) -> None:
    short = lineup.problem
    long = Problem(short.shape, 10 * short.tokens, short.device)
    lineup.ours(names.AUTO, Policy())
    same_scratch = Policy(budget=lineup.race.scratch_of(names.AUTO) or 0)
    lineup.race.enter(names.TENFOLD, lambda: Bundle(long, lineup.builds[0].context(), same_scratch))


def cliffs(lineup: Lineup) -> None:
    rival = names.LIGER if liger_has(lineup.problem.shape) else names.DEEPSPEED
    replace(lineup, skip=[]).rival(rival)
    lineup.ours_within(rival)


def tune(lineup: Lineup) -> None:
    lineup.floor()
    for build in lineup.builds:
        for text, policy in lineup.policies.items():
            name = f"{build.label} {text}" if len(lineup.builds) > 1 else f"ours {text}"
            lineup.race.enter(name, partial(lineup.bundle, policy, build))


def fp8(lineup: Lineup) -> None:
    problem, enter = lineup.problem, lineup.race.enter
    _, own, *variants = lineup.builds

    def bundle(build: Build, policy: Policy) -> Bundle:
        return Fp8Bundle(problem, build.context(), policy, checked="check" not in lineup.skip)

    for name in () if "untiled" in lineup.skip else names.UNTILED_LAYERS:
        lineup.rival(name)
    enter(names.FP8_FLOOR, partial(Fp8Floor, problem, fast_sums=False))
    enter(names.FP8_FAST_FLOOR, partial(Fp8Floor, problem, fast_sums=True))
    lineup.ours(names.AUTO, Policy())
    enter(names.FP8, partial(bundle, own, Policy()))
    enter(names.FP8_IN_BUDGET, partial(bundle, own, Policy(budget=FP8_BUDGET)))
    enter(names.FP8_KEEP, partial(bundle, own, Policy(keep=KEEP_ALL)))
    for text, policy in lineup.policies.items():
        if policy != Policy():
            enter(f"{names.FP8} {text}", partial(bundle, own, policy))
        for variant in variants:
            enter(f"{variant.label} {text}", partial(bundle, variant, policy))


def cpu(lineup: Lineup) -> None:
    lineup.ours(names.AUTO, Policy())
    lineup.race.enter(
        names.FLOOR,
        lambda: Floor(lineup.problem, sgemm_of(lineup.builds[0].context().library.dll)),
    )


SUITES: dict[str, Callable[[Lineup], None]] = {
    suite.__name__: suite for suite in (headline, tenfold, cliffs, tune, fp8, cpu)
}
