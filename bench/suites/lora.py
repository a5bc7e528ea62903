"""A frozen layer with a LoRA adapter on each projection."""

import copy
from functools import cached_property

from peft import LoraConfig, inject_adapter_in_model

from bench import results as names
from bench.lineup import Lineup
from bench.problem import Problem, Reference, autograd_step, relative_errors
from bench.results import Goal, checkpointed
from bench.shapes import Shape

RANK = 16
PATCHED = "patched"


class LoraProblem(Problem):
    """PEFT's default: fp32 adapters on a frozen base."""

    def __init__(self, shape: Shape, tokens: int, device: str) -> None:
        super().__init__(shape, tokens, device)
        config = LoraConfig(r=RANK, target_modules=self.layer.projections, init_lora_weights=False)
        inject_adapter_in_model(config, self.layer)
        for param in self.layer.parameters():
            if param.requires_grad:
                param.data = param.data.float()

    @cached_property
    def reference(self) -> Reference:
        wide = copy.deepcopy(self.layer).float()
        exact = autograd_step(wide, wide, self.x.float(), self.dy.float())
        untiled = autograd_step(self.layer, self.layer, self.x, self.dy)
        return Reference(exact, relative_errors(untiled, exact))


make_problem = LoraProblem


def enter(lineup: Lineup) -> None:
    lineup.rival(names.UNTILED)
    for name, checkpoint in ((str, False), (checkpointed, True)):
        lineup.rival(names.LIGER, checkpoint)
        lineup.patched(name(PATCHED), checkpoint, path="generic")
        lineup.aim(Goal(name(PATCHED), name(names.LIGER), 1, None))
