"""Timing contenders against each other.

A card's speed drifts with its power and temperature, so whole steps are timed, in rounds that give
every contender a turn, in a new order each round.
"""

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Hashable, Iterator

import torch

from bench.contender import Contender
from bench.problem import Problem
from bench.results import Heat, Measurement

TURN_SECONDS = 0.15
MAX_TURN_STEPS = 200

# A step of this many operations takes seconds on a GPU, and averages out the drift by itself.
LONG_STEP = 3e14
LONG_STEP_ROUNDS = 3


def operations(problem: Problem) -> int:
    shape = problem.shape
    return 22 * problem.tokens * shape.rows_per_token * shape.hidden * shape.intermediate


def seconds_per_step(contender: Contender, steps: int) -> float:
    wait = torch.cuda.synchronize if contender.problem.x.is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(steps):
        contender.step()
    wait()
    return (time.perf_counter() - start) / steps


def steps_per_turn(contender: Contender, record: Measurement) -> int:
    """From its last turn. The first goes by a nominal speed, since a trial costs as much."""
    if record.rounds_ms:
        seconds = record.rounds_ms[-1] / 1e3
    else:
        seconds = operations(contender.problem) / (6e14 if contender.problem.x.is_cuda else 1e11)
    return max(1, min(round(TURN_SECONDS / seconds), MAX_TURN_STEPS))


def kernel_times(contender: Contender) -> list[tuple[str, int, float]]:
    """Each kernel's calls and milliseconds in one step, the longest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_per_step(contender, 1)
    events = [event for event in profile.key_averages() if event.self_device_time_total > 0]
    events.sort(key=lambda event: -event.self_device_time_total)
    return [(event.key, event.count, event.self_device_time_total / 1e3) for event in events]


@contextlib.contextmanager
def failure_noted(name: str, record: Measurement) -> Iterator[None]:
    """One contender's failure is no reason to lose the others' results."""
    try:
        yield
    except Exception as error:
        record.failure = f"{type(error).__name__}: {error}"
        print(f"  {name} failed: {record.failure}", flush=True)


class Race:
    def __init__(self, suite: str, problem: Problem) -> None:
        shape = problem.shape
        self.problem = problem
        self.heat = Heat(suite, shape.name, shape.hidden, shape.intermediate, problem.tokens)
        self._runners: list[tuple[str, Contender, Measurement]] = []
        self._known: dict[Hashable, Measurement] = {}

    def enter(self, name: str, build: Callable[[], Contender]) -> None:
        record = self.heat.entries[name] = Measurement()
        with failure_noted(name, record):
            contender = build()
            if contender.key in self._known:
                self.heat.entries[name] = self._known[contender.key]
                return
            if contender.key is not None:
                self._known[contender.key] = record
            contender.admit(record)
            self._runners.append((name, contender, record))

    def scratch_of(self, name: str) -> int | None:
        record = self.heat.entries.get(name)
        return record.scratch if record and not record.failure else None

    def run(self, rounds: int) -> None:
        is_long = operations(self.problem) > LONG_STEP
        shuffler = random.Random(0)
        for _ in range(min(rounds, LONG_STEP_ROUNDS) if is_long else rounds):
            for name, contender, record in shuffler.sample(self._runners, len(self._runners)):
                if not record.failure:
                    with failure_noted(name, record):
                        steps = steps_per_turn(contender, record)
                        record.rounds_ms.append(1e3 * seconds_per_step(contender, steps))
        # Other processes only ever slow a CPU down; a GPU's clock moves both ways.
        on_gpu = self.problem.x.is_cuda
        typical: Callable[[list[float]], float] = statistics.median if on_gpu else min
        for _, _, record in self._runners:
            if not record.failure:
                record.ms = typical(record.rounds_ms)

    def profile(self) -> None:
        for name, contender, record in self._runners:
            with failure_noted(name, record):
                record.kernels = kernel_times(contender)
