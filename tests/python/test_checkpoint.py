"""What a replay computes, and what `keep` holds, under each kind of checkpointing."""

import gc
import weakref
from functools import partial

import pytest
import torch
from support import Gated, assert_same, block_for, step, tokens, twins
from tilemlp._paths import kernels
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


def run_copying_saved(region, x):
    with saved_tensors_hooks(torch.clone, torch.clone):  # as offloading does
        return region(x)


REGIONS = {
    "none": lambda region, x: region(x),
    "early stop": partial(checkpoint, use_reentrant=False),
    "no early stop": partial(checkpoint, use_reentrant=False, early_stop=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "offloaded": run_copying_saved,
}


def region_around(mlp, post_norm):
    def region(x):
        y = mlp(x.tanh())
        return x + (torch.layer_norm(y, y.shape[-1:]) if post_norm else y)

    return region


@pytest.mark.parametrize("keep", ["none", "all", "10KB"])
@pytest.mark.parametrize(
    ("kind", "post_norm", "forwards", "uses_kept"),
    [
        ("none", False, 1, True),
        ("early stop", False, 1, False),
        ("early stop", True, 2, True),
        ("no early stop", False, 2, True),
        ("reentrant", False, 2, True),
        ("offloaded", False, 1, False),
    ],
)
def test_generated_replays(c_calls, monkeypatch, kind, post_norm, forwards, uses_kept, keep):
    def poisoned(kernels, size):
        return torch.full([size], 0xFF, dtype=torch.uint8, device=kernels.device)

    monkeypatch.setattr(kernels.Kernels, "allocate", poisoned)
    model, plain, _ = twins(Gated(), rows=8, keep=keep)
    x = tokens(20)
    actual = step(model, x, partial(REGIONS[kind], region_around(model, post_norm)))
    assert_same(actual, step(plain, x, region_around(plain, post_norm)))
    assert [name for name, _ in c_calls] == ["forward"] * forwards + ["backward"]
    assert c_calls[-1][1] == {"none": 0, "all": 20, "10KB": 7}[keep] * uses_kept


@pytest.mark.parametrize(
    ("kind", "post_norm", "passes"),
    [
        ("none", False, 2),
        ("early stop", False, 2),
        ("early stop", True, 3),
        ("reentrant", False, 3),
    ],
)
def test_generic_replays(kind, post_norm, passes):
    model, plain, _ = twins(block_for("generic"), count=4)
    tiles, x = [], tokens(20)
    model.act.register_forward_hook(lambda *_: tiles.append(1))
    actual = step(model, x, partial(REGIONS[kind], region_around(model, post_norm)))
    assert_same(actual, step(plain, x, region_around(plain, post_norm)))
    assert len(tiles) == 4 * passes


@pytest.mark.parametrize("kind", ["none", "early stop", "reentrant"])
def test_no_buffer_escapes_a_checkpoint_or_outlives_backward(monkeypatch, kind):
    buffers, allocate = [], kernels.Kernels.allocate

    def watched(kernels, size):
        buffer = allocate(kernels, size)
        buffers.append(weakref.ref(buffer.untyped_storage()))
        return buffer

    monkeypatch.setattr(kernels.Kernels, "allocate", watched)
    model, _, _ = twins(Gated(), keep="all")
    gc.disable()  # memory must not wait for the collector
    try:
        y = REGIONS[kind](region_around(model, False), tokens(20).requires_grad_())
        assert sum(buffer() is not None for buffer in buffers) == (kind == "none")
        y.sum().backward()
        assert all(buffer() is None for buffer in buffers)
    finally:
        gc.enable()


@pytest.mark.parametrize("path", ["generated", "generic"])
def test_only_x_and_the_weights_are_saved(path):
    model, _, _ = twins(block_for(path), rows=8)
    x, saved = tokens(20).requires_grad_(), []
    with saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        model(x)
    assert x.data_ptr() in saved
    assert set(saved) <= {tensor.data_ptr() for tensor in (x, *model.parameters())}


def test_a_compiled_replay_computes_nothing(c_calls):
    model, plain, _ = twins(Gated(), rows=8, keep="all")
    region = region_around(model, False)
    compiled = torch.compile(
        lambda x: checkpoint(region, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    x = tokens(20)
    assert_same(step(model, x, compiled), step(plain, x, region_around(plain, False)))
    assert c_calls == [("forward", 0), ("backward", 0)]
