"""What micro-batches cost: a carry that lasts the step, and a plan for each new token count."""

from functools import partial
from itertools import cycle

import torch
from tilemlp import _capi as capi

from bench.contender import Contender
from bench.lineup import Lineup
from bench.ours import PARAMS, Bundle, plan_options
from bench.policy import Policy
from bench.problem import Problem
from bench.results import Goal, Measurement


class MicroBatch(Bundle):
    """Is checked as a step's first micro-batch, and timed as a later one, which adds."""

    def __init__(self, lineup: Lineup, policy: Policy, carried: bool) -> None:
        self.problem, self.checked = lineup.problem, True
        options = plan_options(self.problem, policy)
        options.lasting_carry = carried
        self.plan = capi.Plan(lineup.builds[0].context(), options)
        self.info = self.plan.info
        self.carries = {
            PARAMS[name]: torch.empty_like(weight, dtype=torch.int8)
            for name, weight in self.problem.layer.named_parameters()
            if carried
        }
        for param, carry in self.carries.items():
            self.args.carries[param] = carry.data_ptr()

    def admit(self, record: Measurement) -> None:
        super().admit(record)
        for param in PARAMS.values():
            self.args.add_grads[param] = True


class NewPlan(Contender):
    """A step is only the host's planning, for each of 64 token counts in turn."""

    def __init__(self, problem: Problem, context: capi.Context) -> None:
        self.problem, self.context = problem, context
        self.options = plan_options(problem, Policy())
        self.counts = cycle(range(problem.tokens - 64, problem.tokens))

    def step(self) -> None:
        self.options.tokens = next(self.counts)
        capi.Plan(self.context, self.options)

    def admit(self, record: Measurement) -> None:
        record.scratch = 0


def enter(lineup: Lineup) -> None:
    for path in ("fused", "library"):
        plain, carried = f"{path}, adding", f"{path}, adding with a carry"
        # Without a budget, each plan would trade up to 2% of its time for scratch in its own way.
        policy = Policy(budget=lineup.bundle(Policy(path=path)).info.workspace_bytes, path=path)
        lineup.race.enter(plain, partial(MicroBatch, lineup, policy, carried=False))
        lineup.race.enter(carried, partial(MicroBatch, lineup, policy, carried=True))
        lineup.aim(Goal(carried, plain, 1 / 1.01, None))
    lineup.race.enter("a new plan", lambda: NewPlan(lineup.problem, lineup.builds[0].context()))
