"""Tiny mixtures of experts under each wrapper, which sharded.py runs beside its own cases."""

import functools
import itertools

import routed
import support
import tilemlp
import torch
import torch.distributed as dist
import wrappers
from support import DEVICE
from torch import nn
from torch.nn import functional

# Two micro-batches of each rank's tokens. With 0 the rank runs a token, which no expert gets.
MICRO_BATCHES = [(7, 40), (0, 23)]


class Model(nn.Module):
    def __init__(self, family, implementation=None):
        super().__init__()
        torch.manual_seed(0)
        self.inner = routed.build(family, implementation)
        self.inner.gradient_checkpointing_enable({"use_reentrant": False})
        self.count = 0
        for experts in routed.experts_of(self.inner).values():
            experts.register_forward_pre_hook(lambda _, args: tuple(a[: self.count] for a in args))
            experts.register_forward_hook(lambda _, args, y: functional.pad(y, self.padding))

    @property
    def padding(self):
        return 0, 0, 0, int(not self.count)

    def forward(self, count):
        self.count = count
        generator = torch.Generator().manual_seed(count)
        ids = torch.randint(3, routed.VOCABULARY, (1, max(count, 1)), generator=generator)
        return self.inner(ids.to(DEVICE), use_cache=False).logits.square().sum() / 100


class Fsdp2(wrappers.Fsdp2):
    def shard(self, model):
        from torch.distributed.fsdp import fully_shard

        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, DEVICE)
        inner = list(routed.experts_of(model).values()) if self.level == "experts" else []
        for unit in [*inner, *model.inner.model.layers, model]:
            fully_shard(unit, mesh=mesh)
        return model


class Storing(torch.optim.Optimizer):
    """Replaces each weight by its gradient, which can then be read however it is sharded."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param.copy_(param.grad)


@functools.cache
def alone(family):
    """Each micro-batch's loss, and the gradients."""
    model, losses = Model(family, "eager").to(DEVICE), {}
    for count in itertools.chain(*MICRO_BATCHES):
        losses[count] = model(count)
        (losses[count] / 2).backward()
    return losses, support.gradients(model)


def check(make_wrapper, family, late=False):
    model, wrapper = Model(family).to(DEVICE), make_wrapper()
    report = None if late else tilemlp.patch(model, rows=32)
    wrapper.wrap(model, Storing)
    report = report or tilemlp.patch(model, rows=32)
    losses = {}
    for counts in MICRO_BATCHES:
        count = counts[dist.get_rank()]
        losses[count] = wrapper.model(count)
        wrapper.backward(losses[count], last=counts is MICRO_BATCHES[-1])
    actual = wrapper.full_parameters()

    expected_losses, expected = alone(family)
    support.assert_same(losses, {count: expected_losses[count] for count in losses})
    support.assert_same(actual, expected, limit=3e-5)
    assert support.paths_taken(report) == {"generated"}, report
    assert set(routed.experts_of(model)) <= set(report.generated), report


WRAPPERS = {
    "ddp": wrappers.Ddp,
    "fsdp2": functools.partial(Fsdp2, "layer"),
    "zero3": wrappers.ALL["zero3"],
}
FAMILIES = ["qwen3_moe", "mixtral", "deepseek_v3", "glm4_moe", "gpt_oss", "nemotron_h"]
ALL = {
    f"{name}-experts-{family}": functools.partial(check, wrapper, family, family == "gpt_oss")
    for name, wrapper in WRAPPERS.items()
    for family in FAMILIES
}
ALL["fsdp2-experts-as-a-unit"] = functools.partial(
    check, functools.partial(Fsdp2, "experts"), "qwen3_moe"
)
