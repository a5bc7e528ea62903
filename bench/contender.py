"""What a race needs of a contender, and the check that its results go through."""

import abc
import math
from collections.abc import Hashable

from bench.problem import Problem, Results, relative_errors
from bench.results import FP8_ERROR, Measurement


class Contender(abc.ABC):
    problem: Problem

    # Contenders with the same key do the same work, so only one of them runs.
    key: Hashable = None

    @abc.abstractmethod
    def step(self) -> object:
        """Queues one forward and backward."""

    @abc.abstractmethod
    def admit(self, record: Measurement) -> None:
        """Warms up, and records all but the time. Raises if it should not be timed."""


def record_errors(record: Measurement, problem: Problem, results: Results) -> None:
    reference = problem.reference
    record.errors = relative_errors(results, reference.exact)
    if spoilt := [name for name, error in record.errors.items() if not math.isfinite(error)]:
        for name in spoilt:
            del record.errors[name]  # JSON has no NaN
        raise ArithmeticError(f"not finite: {', '.join(spoilt)}")
    record.error_ratio = max(
        error / reference.untiled_errors[name] for name, error in record.errors.items()
    )


def require_right(record: Measurement, problem: Problem) -> None:
    """Ours is not timed if it is wrong. Whether it is also as exact as untiled is a goal."""
    for name, error in record.errors.items():
        untiled = problem.reference.untiled_errors[name]
        usual = 1e-5 if problem.shape.dtype == "fp32" else 1.5 * untiled
        if error > (FP8_ERROR if record.fp8 else usual):
            raise ArithmeticError(f"{name} is wrong: error {error:.1e}, untiled {untiled:.1e}")
        if record.fp8 and error <= usual:
            raise ArithmeticError(f"{name} is too exact to come from FP8: error {error:.1e}")


def require_identical(first: Results, second: Results) -> None:
    for name, tensor in first.items():
        if not tensor.equal(second[name]):
            raise ArithmeticError(f"{name} differs from run to run")
