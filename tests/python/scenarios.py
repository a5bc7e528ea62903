"""Unusual uses of ZeRO-3 and FSDP2, which sharded.py runs on two ranks beside its own cases."""

import contextlib
import copy
import functools

import support
import tilemlp
import torch
import torch.distributed as dist
import wrappers
from support import DEVICE, HIDDEN
from torch import nn
from torch.utils.checkpoint import checkpoint


def own_tokens(count):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randn(1, count, HIDDEN, generator=generator).to(DEVICE)


def under_zero3(model):
    wrapper = wrappers.Zero3(prefetch=0)
    trained = [param for param in model.parameters() if param.requires_grad]
    wrapper.wrap(model.to(DEVICE), lambda _: torch.optim.SGD(trained, lr=0.5))
    return wrapper


def train_a_step(wrapper):
    for last in (False, True):
        wrapper.backward(wrapper.model(own_tokens(20 + 30 * dist.get_rank())).square().mean(), last)


class OnlyOnRankZero(nn.Module):
    def __init__(self, path):
        super().__init__()
        self.always, self.mlp = nn.Linear(HIDDEN, HIDDEN), support.block_for(path)

    def forward(self, x):
        x = self.always(x)
        return x if dist.get_rank() else x + self.mlp(x)


def zero3_leaf_that_one_rank_runs(path):
    from deepspeed.utils import set_z3_leaf_modules

    model = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), OnlyOnRankZero(path))
    plain, results = copy.deepcopy(model), []
    report = tilemlp.patch(model, rows=8)
    for one in (model, plain):
        set_z3_leaf_modules(one, [OnlyOnRankZero])
        wrapper = under_zero3(one)
        train_a_step(wrapper)
        results.append(wrapper.full_parameters())
    support.assert_same(*results)
    expected = {path.replace("lora", "generated")}
    assert support.paths_taken(report) == (set() if dist.get_rank() else expected)


@contextlib.contextmanager
def gathered_without_hooks(engine):
    """What a trainer for reinforcement learning does in order to generate."""
    import deepspeed

    offload = engine.optimizer.parameter_offload
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        for hooks in (offload.forward_hooks, offload.backward_hooks):
            while hooks:
                hooks.pop().remove()
        dist.barrier()  # DeepSpeed waits only for its last gather, and gloo reorders them
        yield
    offload._register_deepspeed_module(offload.module)


def zero3_generating_between_steps(path):
    model = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), support.block_for(path))
    plain, results = copy.deepcopy(model), []
    tilemlp.patch(model, rows=8)
    for one in (model, plain):
        wrapper, outputs = under_zero3(one), {}
        for turn in range(2):
            with gathered_without_hooks(wrapper.model), torch.no_grad():
                for count in (20, 1, 3)[dist.get_rank() :]:
                    outputs[f"{turn}, {count}"] = one(own_tokens(count))
            train_a_step(wrapper)
        with torch.no_grad():
            outputs["one token on one rank"] = wrapper.model(own_tokens(1 + 20 * dist.get_rank()))
        results.append(wrapper.full_parameters() | outputs)
    support.assert_same(*results)
    tilemlp.unpatch(model)
    assert not any(vars(part).get("_external_params") for part in model.modules())


class TilesAClosure(support.Gated):
    is_tiled = False

    def forward(self, x):
        def block(tile):
            return support.Gated.forward(self, tile)

        return tilemlp.tiled(block, x, self.parameters(), rows=8) if self.is_tiled else block(x)


def zero3_closure():
    model = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), TilesAClosure())
    plain, results = copy.deepcopy(model), []
    model[1].is_tiled = True
    for one in (model, plain):
        wrapper = under_zero3(one)
        for _ in range(2):
            train_a_step(wrapper)
        results.append(wrapper.full_parameters())
    support.assert_same(*results)


class Reusing(nn.Module):
    def __init__(self, path, order, nested, checkpointed):
        super().__init__()
        mlp = support.block_for(path)
        self.first, self.norm = nn.Linear(HIDDEN, HIDDEN), nn.LayerNorm(HIDDEN)
        self.mlp = nn.Sequential(mlp) if nested else mlp
        self.order, self.checkpointed = order.split(), checkpointed

    def forward(self, x):
        x = self.first(x)
        for name in self.order:
            layer = getattr(self, name)
            replays = self.checkpointed and name == "mlp"
            x = x + (checkpoint(layer, x, use_reentrant=False) if replays else layer(x))
        return x.square().mean()


def fsdp2_group_with_a_reused_mlp(path, order, nested=False, checkpointed=False):
    from torch.distributed.fsdp import fully_shard

    model = Reusing(path, order, nested, checkpointed).to(DEVICE)
    alone = copy.deepcopy(model)
    report = tilemlp.patch(model, rows=8)
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    for unit in ([model.norm, model.mlp], model):
        fully_shard(unit, mesh=mesh)
    optimizers = [torch.optim.SGD(one.parameters()) for one in (model, alone)]
    results = []
    for _ in range(2):
        model(own_tokens(20)).backward()
        alone(own_tokens(20)).backward()
        actual, expected = {}, {}
        for (name, ours), own in zip(model.named_parameters(), alone.parameters(), strict=True):
            if own.requires_grad:
                dist.all_reduce(own.grad.div_(dist.get_world_size()))
                actual[name], expected[name] = wrappers.whole(ours.grad), own.grad
        results.append((actual, expected))
        largest = max(grad.abs().max().item() for grad in expected.values())
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.01 / largest  # or some orders would diverge
            optimizer.step()
            optimizer.zero_grad()
    for actual, expected in results:
        support.assert_same(actual, expected)
    assert support.paths_taken(report) == {path}


reused = fsdp2_group_with_a_reused_mlp
ALL = {
    "zero3-leaf-on-one-rank": functools.partial(zero3_leaf_that_one_rank_runs, "generic"),
    "zero3-leaf-on-one-rank-lora": functools.partial(zero3_leaf_that_one_rank_runs, "lora"),
    "zero3-closure": zero3_closure,
}
ALL["zero3-generating-lora"] = functools.partial(zero3_generating_between_steps, "lora")
for path in ("generated", "generic"):
    ALL |= {
        f"zero3-generating-{path}": functools.partial(zero3_generating_between_steps, path),
        f"fsdp2-reused-{path}": functools.partial(reused, path, "norm mlp mlp"),
        f"fsdp2-reused-early-{path}": functools.partial(reused, path, "mlp mlp norm"),
        f"fsdp2-reused-around-{path}": functools.partial(reused, path, "mlp norm mlp mlp"),
        f"fsdp2-reused-nested-{path}": functools.partial(reused, path, "norm mlp mlp", nested=True),
        f"fsdp2-reused-checkpoint-{path}": functools.partial(
            reused, path, "norm mlp mlp", checkpointed=True
        ),
    }
