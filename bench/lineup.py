"""What a suite uses to enter contenders and goals in a race."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tilemlp import _capi as capi

from bench import results as names
from bench import rivals
from bench.floor import Floor
from bench.ours import Bundle, Patched
from bench.policy import Policy
from bench.problem import Problem
from bench.race import Race
from bench.results import Goal, checkpointed, within

# The word by which --skip leaves each out.
OPTIONAL_RIVALS = {
    names.COMPILED: "compile",
    names.DEEPSPEED: "deepspeed",
    names.LIGER_FUSED: "liger-fused",
    names.QUACK: "quack",
}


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
    builds: list[Build]  # one for each of the suite's `computes`, then those of --libraries
    skip: list[str]
    policies: dict[str, Policy]

    @property
    def problem(self) -> Problem:
        return self.race.problem

    def aim(self, goal: Goal) -> None:
        self.race.heat.goals.append(goal)

    def rival(self, name: str, checkpoint: bool = False) -> None:
        if OPTIONAL_RIVALS.get(name) not in self.skip:
            build = partial(rivals.contender, name, self.problem, checkpoint)
            self.race.enter(checkpointed(name) if checkpoint else name, build)

    def bundle(
        self, policy: Policy, build: Build | None = None, kind: type[Bundle] = Bundle
    ) -> Bundle:
        context = (build or self.builds[0]).context()
        return kind(self.problem, context, policy, checked="check" not in self.skip)

    def ours(self, name: str, policy: Policy) -> None:
        """Enters a bundle, called through the C API."""
        self.race.enter(name, partial(self.bundle, policy))

    def ours_within(self, rival: str, share: float = 1) -> None:
        if scratch := self.race.scratch_of(rival):
            self.ours(within(rival, share), Policy(budget=int(scratch * share)))

    def patched(self, name: str, checkpoint: bool = False, **options: Any) -> None:
        """Enters the problem's layer after `tilemlp.patch`."""
        if "patch" not in self.skip:
            self.race.enter(name, partial(Patched, self.problem, checkpoint, **options))

    def floor(self) -> None:
        self.race.enter(names.FLOOR, partial(Floor, self.problem))

    def least_scratch(self, entries: tuple[str, ...]) -> int:
        return min(filter(None, map(self.race.scratch_of, entries)), default=0)
