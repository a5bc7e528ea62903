"""The ranks of test_gather_ranks.py.

There are four, on gloo or sharing a card over NCCL. Each case runs on the first few of them, and
leaves a verdict for each. The references stay on the CPU, and `fully_shard` moves the rest.
"""

import contextlib
import copy
import datetime
import functools
import gc
import io
import itertools
import json
import os
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import fp8_reference
import pytest
import support
import tilemlp
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import DEVICE, HIDDEN
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

RANKS = 4
FORMATS = ("fp8", "mxfp8")
TIMEOUT = datetime.timedelta(seconds=60)


class Block(nn.Module):
    def __init__(self, hidden, units):
        super().__init__()
        self.gate = nn.Linear(hidden, units, bias=False)
        self.up = nn.Linear(hidden, units, bias=False)
        self.down = nn.Linear(units, hidden, bias=False)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Model(nn.Module):
    """With a tie inside an MLP, and layers that are gathered as they are."""

    def __init__(self, tied=True):
        super().__init__()
        self.first = nn.Linear(HIDDEN, HIDDEN)
        self.mlps = nn.ModuleList([support.Gated(), support.Gated()])
        if tied:
            self.mlps[1].gate.weight = self.mlps[1].up.weight

    def forward(self, x):
        x = self.first(x)
        x = x + self.mlps[0](x)
        return x + checkpoint(self.mlps[1], x, use_reentrant=False)


def shard(model, mesh, dtype=None, **options):
    policy = MixedPrecisionPolicy(dtype, torch.float32)
    for unit in [*getattr(model, "mlps", []), model]:
        fully_shard(unit, mesh=mesh, mp_policy=policy, **options)
    return model


@contextlib.contextmanager
def recording():
    """What each all-gather and all-reduce was given, and what it gave back."""
    calls, gather, reduce = [], dist.all_gather_into_tensor, dist.all_reduce

    def all_gather(output_tensor, input_tensor, group, async_op=False):
        gather(output_tensor, input_tensor, group)
        calls.append((input_tensor.nbytes, output_tensor.clone()))

    def all_reduce(tensor, op, group):
        reduce(tensor, op, group)
        calls.append((tensor.nbytes, tensor.clone()))

    names = [
        name for name in ("all_gather_into_tensor", "all_gather_single") if hasattr(dist, name)
    ]
    with mock.patch.multiple(dist, **dict.fromkeys(names, all_gather), all_reduce=all_reduce):
        yield calls


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_gathers(block, whole, mesh, format, dtype=None):
    """The bytes on the wire, and the weights made of them, are those of `whole` in one process."""
    with recording() as calls:
        block.unshard()
    *small, (_, wire) = calls
    assert wire.dtype == torch.uint8
    wire = wire.view(mesh.size(), -1)
    for (name, weight), (_, scales) in zip(whole.named_parameters(), small, strict=True):
        codes, values, expected_scales = fp8_reference.quantize(weight, format)
        rows, columns = weight.shape
        length = -(-rows // mesh.size()) * columns
        sent, wire = wire[:, :length].reshape(-1, columns), wire[:, length:]
        assert_equal(sent[:rows], codes)
        if format == "mxfp8":
            assert_equal(scales[:rows], expected_scales)
        assert_equal(block.get_parameter(name).data, values.to(dtype or weight.dtype))
    assert wire.numel() == 0
    gathered = list(block.parameters())
    block.reshard()
    assert all(weight.untyped_storage().nbytes() == 0 for weight in gathered)


def gather(whole, mesh, format, dtype=None):
    """Checks the first gather and a later one, which FSDP2 does differently. Returns weights."""
    block = copy.deepcopy(whole)
    tilemlp.quantize_gather(block, format)
    shard(block, mesh, dtype)
    for _ in range(2):
        assert_gathers(block, whole, mesh, format, dtype)
    block.unshard()
    return block


def uneven_and_empty_shards(mesh, format):
    for hidden, units, dtype in [(96, 192, None), (70, 101, torch.bfloat16), (33, 2, None)]:
        whole = Block(hidden, units)
        whole.up.weight.data *= torch.logspace(-6, 6, units)[:, None]  # each rank's own range
        gather(whole, mesh, format, dtype)
    gather(Block(40, 1).bfloat16(), mesh, format)


def tied_weights(mesh, format):
    whole = Block(50, 50)
    whole.gate.weight = whole.down.weight = whole.up.weight
    block = gather(whole, mesh, format)
    assert block.gate.weight is block.up.weight is block.down.weight


def every_bf16_value(mesh, format):
    """Up to 448, which also leads each block, so every scale is 1 and every tie is met."""
    sizes = torch.arange(0x43E1, dtype=torch.int16).view(torch.bfloat16).float()
    values = torch.cat([sizes, -sizes])
    values = nn.functional.pad(values, (0, -len(values) % 31)).view(-1, 31)
    whole = Block(32, len(values))
    whole.up.weight.data = nn.functional.pad(values, (1, 0), value=448)
    block = gather(whole, mesh, format)
    assert_equal(block.up.weight.data, whole.up.weight.data.to(torch.float8_e4m3fn).float())


def zeros_and_outliers(mesh, format):
    whole = Block(64, 10)
    whole.gate.weight.data.zero_()
    whole.up.weight.data[9, 40] = largest = torch.finfo(torch.float32).max
    whole.down.weight.data *= 1e-39
    block = gather(whole, mesh, format)
    assert all(weight.isfinite().all() for weight in block.parameters())
    assert not block.gate.weight.any()
    up = block.up.weight.data
    assert 0.875 * largest <= up[9, 40] <= largest
    assert up.count_nonzero() == (1 if format == "fp8" else up.numel() - 31)


def non_finite_weights(mesh, format):
    for value, row in itertools.product([torch.nan, torch.inf, -torch.inf], [0, 9]):
        whole = Block(64, 10)
        whole.up.weight.data[row, 40] = value
        block = gather(whole, mesh, format)
        spoiled = torch.full((10, 64), format == "fp8")
        spoiled[row, 32:] = True
        assert_equal(block.up.weight.isnan(), spoiled)
        assert block(torch.ones(1, 64, device=DEVICE)).isnan().all()


def a_jump_between_steps(mesh, format):
    whole = Block(64, 10)
    block = gather(whole, mesh, format)
    block.reshard()
    with torch.no_grad():
        for weight in [*whole.parameters(), *block.parameters()]:
            weight.mul_(1000)
    assert_gathers(block, whole, mesh, format)


def half_the_bytes(mesh, format):
    """Over a step: all that the collectives are given, scales and padding included."""
    totals = []
    for quantized in (False, True):
        block = Block(256, 896)  # Llama-3-8B's, over 16
        if quantized:
            tilemlp.quantize_gather(block, format)
        shard(block, mesh, torch.bfloat16, reshard_after_forward=True)
        with recording() as calls:
            block(torch.ones(1, 256, device=DEVICE)).sum().backward()
        totals.append(sum(size for size, _ in calls))
    plain, ours = totals
    assert plain >= 2 * 2 * 3 * 256 * 896 / mesh.size()
    assert ours == (plain // 2 + 2 * 3 * 4 if format == "fp8" else plain * 33 // 64)
    assert ours <= 0.53 * plain


def half_the_bytes_of_llama(mesh, format):
    """One gather at Llama-3-8B's own size."""
    with torch.device(DEVICE):
        block = Block(4096, 14336)
    tilemlp.quantize_gather(block, format)
    with recording() as calls:
        shard(block, mesh, torch.bfloat16).unshard()
    share = sum(size for size, _ in calls) * mesh.size() / (2 * 3 * 4096 * 14336)
    assert 0.5 < share <= 0.53, share


def tokens(step, rank):
    return torch.randn(5 + rank, HIDDEN, generator=torch.Generator().manual_seed(9 * step + rank))


def rounded(whole, format):
    model = copy.deepcopy(whole)
    for weight in model.mlps.parameters():
        weight.data = fp8_reference.quantize(weight, format)[1]
    return model


def full_state(model):
    """As an unpatched model in one process, through a file that only PyTorch's types may be in."""
    file = io.BytesIO()
    torch.save({key: value.full_tensor() for key, value in model.state_dict().items()}, file)
    file.seek(0)
    whole = Model()
    whole.load_state_dict(torch.load(file, weights_only=True))
    return whole


def training(mesh, format):
    """Each step's gradients are those at the rounded weights, and update the unrounded ones."""
    whole = Model()
    model = copy.deepcopy(whole)
    reports = []
    calls = [lambda: tilemlp.quantize_gather(model, format), lambda: shard(model, mesh)]
    calls.insert(mesh.size() % 3, lambda: reports.append(tilemlp.patch(model, rows=4)))
    for call in calls:  # patched first, second or last
        call()
    assert reports[0].generated and not reports[0].generic
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=format == "fp8")
    alone = torch.optim.AdamW(whole.parameters(), 1e-2)
    for step in range(2):
        twin = rounded(full_state(model), format)
        for rank in range(mesh.size()):
            (twin(tokens(step, rank)).square().sum() / mesh.size()).backward()
        model(tokens(step, mesh.get_rank()).to(DEVICE)).square().sum().backward()
        grads = {name: param.grad.full_tensor() for name, param in model.named_parameters()}
        support.assert_same(grads, support.gradients(twin))
        for name, param in whole.named_parameters():
            param.grad = grads[name].cpu()
        for one in (optimizer, alone):
            one.step()
            one.zero_grad()
        support.assert_same(full_state(model).state_dict(), whole.state_dict())
    assert support.paths_taken(reports[0]) == {"generated"}


def mixed_precision(mesh, format, compute=None):
    """Untied, since PyTorch 2.16 sums a tie's uses in fp32 if we gather it, and else in bf16."""
    model = Model(tied=False)
    twin = rounded(model, format)
    reports = [tilemlp.patch(one, compute=compute) for one in (model, twin)]
    tilemlp.quantize_gather(model, format)
    x = tokens(0, mesh.get_rank()).to(DEVICE)
    results = []
    for one in (model, twin):
        y = shard(one, mesh, torch.bfloat16)(x)
        y.square().sum().backward()
        results.append([y, *(param.grad.to_local() for param in one.parameters())])
    assert_equal(*results)
    assert support.paths_taken(reports[0]) == {"generated"}

    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    moments = [
        state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")
    ]
    for tensor in [*moments, *model.state_dict().values()]:
        assert (type(tensor.to_local()), tensor.dtype) == (torch.Tensor, torch.float32)
    return results[0][0]


def fp8_products(mesh, format):
    """The gathered weights are widened, and then cast as any others are."""
    exact = rounded(Model(tied=False), format)(tokens(0, mesh.get_rank()))
    errors = []
    for compute in (None, "fp8"):
        torch.manual_seed(0)
        errors.append(support.error(mixed_precision(mesh, format, compute), exact))
    assert 1.5 * errors[0] < errors[1] <= 0.12, errors


def from_the_meta_device(mesh, format):
    whole = Model()
    saved = shard(copy.deepcopy(whole), mesh).state_dict()

    def by_copy(model):
        model.to_empty(device="cpu").load_state_dict(saved)

    def by_assignment(model):
        model.load_state_dict(saved, assign=True)

    def in_place(model):
        for key, value in model.to_empty(device="cpu").state_dict().items():
            value.copy_(saved[key])

    def from_full(model):
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(model, whole.state_dict(), options=options)

    for load in (by_copy, by_assignment, in_place, from_full):
        with torch.device("meta"):
            model = Model()
        tilemlp.quantize_gather(model, format)
        load(shard(model, mesh))
        x = tokens(0, 0)
        support.assert_same({"y": model(x)}, {"y": rounded(whole, format)(x)})
        for block, expected in zip(model.mlps, whole.mlps, strict=True):
            assert_gathers(block, expected, mesh, format)


def distributed_checkpoint(mesh, format):
    whole = Model()
    model, plain = copy.deepcopy(whole), shard(Model(), mesh)
    tilemlp.quantize_gather(model, format)
    folder = Path(tempfile.gettempdir(), format)
    where = {"checkpoint_id": folder, "process_group": mesh.get_group()}
    dcp.save(shard(model, mesh).state_dict(), **where)
    dcp.load(plain.state_dict(), **where)
    assert_equal(full_state(plain).state_dict(), whole.state_dict())


def inference_mode(mesh, format):
    whole = Model()
    model = copy.deepcopy(whole)
    tilemlp.quantize_gather(model, format)
    shard(model, mesh)
    x = tokens(0, 0)
    expected = rounded(whole, format)(x)
    with torch.inference_mode():
        for _ in range(2):
            support.assert_same({"y": model(x)}, {"y": expected})


def replicated_shards(_, format):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    whole = Block(70, 101)
    block = copy.deepcopy(whole)
    tilemlp.quantize_gather(block, format)
    assert_gathers(shard(block, mesh), whole, mesh["shard"], format)


def one_rank(mesh, format):
    block = Block(70, 101)
    expected = fp8_reference.quantize(block.up.weight, format)[1]
    tilemlp.quantize_gather(block, format)
    shard(block, mesh).unshard()
    assert_equal(block.up.weight.data, expected)


def refusals(mesh, format):
    model = Model()
    fully_shard(model.mlps[0], mesh=mesh)
    with pytest.raises(RuntimeError, match=r"mlps\.0 is already sharded.*before it"):
        tilemlp.quantize_gather(model, format)
    block = Block(64, 32)
    tilemlp.quantize_gather(block, format)
    shard(block, mesh, shard_placement_fn=lambda _: Shard(1))
    with pytest.raises(NotImplementedError, match="sharded by rows"):
        block(torch.ones(1, 64))


SIZES = {
    uneven_and_empty_shards: (2, 3, 4),
    tied_weights: (2, 3, 4),
    every_bf16_value: (3,),
    zeros_and_outliers: (4,),
    non_finite_weights: (3,),
    a_jump_between_steps: (3,),
    half_the_bytes: (2, 3, 4),
    training: (2, 3, 4),
    mixed_precision: (3,),
    fp8_products: (2,),
    from_the_meta_device: (3,),
    distributed_checkpoint: (3,),
    inference_mode: (3,),
    replicated_shards: (4,),
    one_rank: (1,),
    refusals: (2,),
}
if DEVICE == "cuda":  # a sample, since ranks that share a card communicate slowly
    SIZES = {
        uneven_and_empty_shards: (2, 3, 4),
        tied_weights: (3,),
        every_bf16_value: (3,),
        zeros_and_outliers: (4,),
        non_finite_weights: (3,),
        half_the_bytes: (2,),
        half_the_bytes_of_llama: (2,),
        training: (2,),
        mixed_precision: (3,),
        fp8_products: (2,),
    }
CASES = {
    f"{check.__name__}-{format}-{size}": (check, format, size)
    for check, sizes in SIZES.items()
    for format, size in itertools.product(FORMATS, sizes)
}


def new_group(size):
    return dist.new_group(list(range(size)), TIMEOUT, "nccl" if DEVICE == "cuda" else "gloo")


def main(folder, rank):
    tempfile.tempdir = folder  # which the ranks share
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if DEVICE == "cuda":
        support.share_the_card(rank)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dist.init_process_group("gloo", f"file://{folder}/store", 3 * TIMEOUT, RANKS, rank)
    # On gloo a group for each case, so that a rank that fails ends only that one for its peers.
    # NCCL's take seconds to connect.
    group_of = functools.cache(new_group) if DEVICE == "cuda" else new_group
    gc.freeze()
    verdicts = {}
    for name, (check, format, size) in CASES.items():
        group = group_of(size)
        if rank < size and (check is not fp8_products or support.has_fp8()):
            torch.manual_seed(0)
            try:
                check(dist.DeviceMesh.from_group(group, DEVICE), format)
                verdicts[name] = "passed"
            except (Exception, pytest.fail.Exception):
                verdicts[name] = traceback.format_exc()
            Path(folder, f"{rank}.json").write_text(json.dumps(verdicts))
        dist.barrier()
    os._exit(0)  # without waiting for NCCL to take its groups apart
