"""One rank of test_sharded.py: `python sharded.py FOLDER RANK RANKS PREFIX...`.

It trains each case whose name has one of the prefixes beside the same model in one process, and
writes a verdict for each.
"""

import collections
import copy
import datetime
import itertools
import json
import math
import os
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import adapted
import routed_ranks
import scenarios
import support
import tensor_parallel
import tilemlp
import torch
import torch.distributed as dist
import wrappers
from support import DEVICE, HIDDEN
from tilemlp._paths import generic
from torch import nn
from torch.utils.checkpoint import checkpoint

RANKS = 2
ROWS = 96
GENERATED = ("generated", "fp8", "lora", "qlora")

# Optimizer steps, of two micro-batches, of each rank's tokens.
SCHEDULE = [[(64, 320), (0, 320)], [(320, 0), (200, 150)]]


class Case(NamedTuple):
    wrapper: str
    path: str  # "tiled" is the generic path, called by hand; any in GENERATED is that path
    checkpoint: str
    shared: bool
    late: bool = False  # patched after it is wrapped

    def __str__(self):
        return "-".join([*self[:3], *["shared"] * self.shared, *["late"] * self.late])


def adapted_cases_of(wrapper):
    yield Case(wrapper, "lora", "checkpoint", False)
    if wrapper.endswith(("ddp", "block", "adapter", "zero3")):
        yield Case(wrapper, "lora", "plain", DEVICE == "cpu" and "adapter" not in wrapper, True)
        yield Case(wrapper, "qlora", "checkpoint", False)
    if wrapper.endswith("adapter"):
        yield Case(wrapper, "lora", "plain", False)


def cases_of(wrapper):
    if not wrapper.endswith("linear"):
        yield from adapted_cases_of(wrapper)
    if wrapper.endswith("adapter"):
        return
    variants = [("checkpoint", False), ("plain", False), ("checkpoint", True)]
    if wrapper.endswith("bf16"):
        variants = variants[:1]
    elif DEVICE == "cpu":
        variants += [("plain", True), ("plain", False, True)]
        if wrapper.endswith(
            ("ddp", "block", "zero3")
        ):  # FSDP needs such a region to be whole units
            variants += [("reentrant", False)]
    elif wrapper.endswith(("linear", "prefetch")):  # ranks that share a GPU communicate slowly
        variants = variants[:1]
    for path, variant in itertools.product(["generated", "generic"], variants):
        yield Case(wrapper, path, *variant)
    if wrapper in ("ddp", "fsdp1_mlp_flat", "fsdp2_block", "zero3"):
        yield from (Case(wrapper, "tiled", kind, False) for kind in ("plain", "checkpoint"))
    if wrapper in ("ddp", "fsdp2_block") or wrapper.endswith("bf16"):
        yield Case(wrapper, "fp8", "checkpoint", False)


def cases(family):
    """The name of each, and a function that checks it."""
    table = {str(case): partial(check, case) for name in wrappers.ALL for case in cases_of(name)}
    table |= scenarios.ALL | tensor_parallel.ALL | routed_ranks.ALL
    return {name: run for name, run in table.items() if name.startswith(family)}


class TiledByHand(support.Gated):
    rows = None

    def forward(self, x):
        if self.rows is None:
            return super().forward(x)
        return tilemlp.tiled(super().forward, x, self.parameters(), rows=self.rows)


def mlp_for(path):
    if path == "qlora":  # a wrapper shards only floats, so the codes are stored as such
        return adapted.qlora(storage=torch.float32)
    return TiledByHand() if path == "tiled" else support.block_for(path)


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(HIDDEN), mlp

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        mlps = [mlp_for(case.path) for _ in "12"]
        self.checkpoint = case.checkpoint
        self.first = nn.Linear(HIDDEN, HIDDEN)
        self.blocks = nn.ModuleList(Block(mlp) for mlp in ([mlps[0]] * 2 if case.shared else mlps))
        self.last = nn.Linear(HIDDEN, HIDDEN)
        if case.wrapper.endswith("flat"):  # a flat parameter is trained whole
            self.requires_grad_()

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            if self.checkpoint == "plain":
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.checkpoint == "reentrant")
        return self.last(x).square().sum() / 1000


class Summing(torch.optim.Optimizer):
    """SGD, whose last step replaces each weight by the sum of its gradients.

    So gradients can be read exactly, the same way however they are sharded.
    """

    def __init__(self, model):
        super().__init__([p for p in model.parameters() if p.requires_grad], {"lr": 0.02})
        self.sums, self.steps = {}, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        for group in self.param_groups:
            for param in filter(lambda p: p.grad is not None, group["params"]):
                total = self.sums[param] = param.grad + self.sums.get(param, 0)
                param.copy_(
                    total if self.steps == len(SCHEDULE) else param - group["lr"] * param.grad
                )


def data(counts, rank):
    generator = torch.Generator().manual_seed(counts[0] + rank)
    return torch.randn(1, counts[rank], HIDDEN, generator=generator).to(DEVICE)


def train_alone(model):
    optimizer = Summing(model)
    for micro_batches in SCHEDULE:
        for counts, rank in itertools.product(micro_batches, range(RANKS)):
            (model(data(counts, rank)) / RANKS).backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.named_parameters())


def watch_weights(model, wrapper):
    """The up weights as the first block's forward last saw them."""
    seen, mlp = [], model.blocks[0].mlp
    up = getattr(mlp.up, "base_layer", mlp.up)

    def note(*_):
        seen[:] = [vars(up).get("weight", up._parameters.get("weight"))]

    (up if wrapper.shards_linears else mlp).register_forward_hook(note)
    return seen


def train(model, case, schedule, once_wrapped=lambda: None):
    """Returns the wrapper, and per micro-batch the collectives and whether weights were freed."""
    wrapper = wrappers.ALL[case.wrapper]()
    seen = watch_weights(model, wrapper)
    wrapper.wrap(model, Summing)
    once_wrapped()
    counted, released = [], []
    for micro_batches in schedule:
        for counts in micro_batches:
            wrappers.collectives.clear()
            loss = wrapper.model(data(counts, dist.get_rank()).to(wrapper.dtype))
            released.append(seen[0].untyped_storage().nbytes() == 0)
            # Takes the released memory, so that a pointer kept from forward would read NaN.
            poison = [torch.full([n * HIDDEN * 160], torch.nan, device=DEVICE) for n in (1, 1, 3)]
            wrapper.backward(loss, last=counts is micro_batches[-1])
            counted.append(collections.Counter(wrappers.collectives))
            del poison
    return wrapper, counted, released


def assert_near_in_fp8(actual, exact):
    """The other layers' gradients pass through the MLPs only in part, so they may be more exact."""
    inside = [name for name in exact if ".mlp." in name]
    support.assert_in_fp8(*({name: one[name] for name in inside} for one in (actual, exact)))
    assert all(support.error(actual[name], exact[name]) <= 0.12 for name in exact)


def assert_as_exact_overall(actual, untiled, exact):
    """After two steps, the error of one small tensor is a tenth up or down by chance."""
    support.assert_as_exact(actual, untiled, exact)
    trained = [name for name, param in exact.items() if param.requires_grad]
    ours, theirs = (
        math.hypot(*(support.error(one[name], exact[name]) for name in trained))
        for one in (actual, untiled)
    )
    assert ours <= 1.1 * theirs, (ours, theirs)


def check(case):
    model = Model(case).to(DEVICE)
    alone, unpatched = copy.deepcopy(model), copy.deepcopy(model)
    reports = []

    def patch():
        compute = "fp8" if case.path == "fp8" else None
        reports.append(tilemlp.patch(model, rows=ROWS, keep="100KB", compute=compute))

    if case.path == "fp8" and not case.wrapper.endswith("bf16"):
        for block in model.blocks:
            block.forward = torch.autocast(DEVICE, torch.bfloat16)(block.forward)
    if case.path == "tiled":
        for block in model.blocks:
            block.mlp.rows = ROWS
    elif not case.late:
        patch()
    generic._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrapper, counted, released = train(model, case, SCHEDULE, *[patch] * case.late)
    actual = wrapper.full_parameters()
    mixed = wrapper.dtype != torch.float32
    baseline, (native, *_), _ = train(unpatched, case, SCHEDULE if mixed else [SCHEDULE[0][:1]])
    untiled = baseline.full_parameters() if mixed else None

    # No collective follows, so a rank that fails here leaves none waiting.
    if case.path == "qlora":  # whose codes are no numbers
        expected = {name: one for name, one in train_alone(alone).items() if one.requires_grad}
        support.assert_same({name: actual[name] for name in expected}, expected)
    elif case.path == "fp8":
        assert_near_in_fp8(actual, train_alone(alone))
    elif mixed and case.path == "lora":
        assert_as_exact_overall(actual, untiled, train_alone(alone))
    elif mixed:
        support.assert_as_exact(actual, untiled, train_alone(alone))
    else:
        support.assert_same(actual, train_alone(alone))
    for report in reports:
        expected = "generated" if case.path in GENERATED else case.path
        expected = "untiled" if wrapper.shards_linears else expected
        assert support.paths_taken(report) == {expected}, report
    ours = [str(one.message) for one in caught if "tilemlp" in str(one.message)]
    assert len(ours) == wrapper.shards_linears, ours
    wrapper.check_released(released)
    wrapper.check_collectives(counted, native, case)


def main(folder, rank, ranks, family):
    if DEVICE == "cuda":
        support.share_the_card(rank)
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    os.environ.update(DS_ACCELERATOR=DEVICE, GLOO_SOCKET_IFNAME="lo")
    wrappers.count_collectives()
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo",
        init_method=f"file://{folder}/store",
        timeout=datetime.timedelta(seconds=90),
        rank=rank,
        world_size=ranks,
    )
    warnings.simplefilter("ignore")
    verdicts = {}
    for case, run in cases(family).items():
        if "-fp8-" in case and not support.has_fp8():
            continue
        print(f"{datetime.datetime.now():%X} {case}", flush=True)
        try:
            torch.manual_seed(0)
            run()
            verdicts[case] = "passed"
        except Exception:
            verdicts[case] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(verdicts))
    dist.barrier()
    os._exit(0)  # DeepSpeed sometimes aborts while the interpreter shuts down


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), tuple(sys.argv[4:]))
