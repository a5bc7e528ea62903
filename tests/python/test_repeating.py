"""The generic path tiles only a forward that it can repeat exactly, and is never wrong."""

import contextlib
import copy
import functools
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import support
import tilemlp
import torch
from support import (
    DEVICE,
    HIDDEN,
    Gated,
    assert_same,
    block_for,
    step,
    tokens,
    twins,
    with_tiled_lora,
)
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


@contextlib.contextmanager
def rescaled(model):
    from peft.helpers import rescale_adapter_scale

    with rescale_adapter_scale(model, 0.5):
        yield


@contextlib.contextmanager
def hooked(model):
    with model.act.register_forward_hook(lambda _, __, out: out.tanh()):
        yield


@contextlib.contextmanager
def with_another_activation(model):
    model.act = nn.Tanh()
    yield
    model.act = nn.SiLU()


@contextlib.contextmanager
def with_dropout_off(model):
    model.up.lora_dropout.default.p = 0.0
    yield
    model.up.lora_dropout.default.p = 0.9


@contextlib.contextmanager
def frozen_afterwards(model):
    yield
    model.up.requires_grad_(False)


@pytest.mark.parametrize(
    "setting", [rescaled, hooked, with_another_activation, with_dropout_off, frozen_afterwards]
)
def test_backward_sees_the_module_as_forward_did(setting):
    model, plain, report = twins(with_tiled_lora(Gated(), lora_dropout=1e-9), count=3)

    def forward(one, x):
        with setting(one):
            return one(x)

    x = tokens(12)
    assert_same(*(step(one, x, functools.partial(forward, one)) for one in (model, plain)))
    assert support.paths_taken(report) == {"generic"}
    assert repr(model) == repr(plain)
    assert model.up.scaling == plain.up.scaling
    assert not model.act._forward_hooks


@pytest.mark.parametrize("kind", ["number", "branch", "constant", "tensor", "in place"])
def test_state_that_cannot_be_restored_raises(kind):
    outside = types.SimpleNamespace(number=2.0, tensor=torch.full([1], 2.0, device=DEVICE))
    hooks = {
        "number": lambda out: out * outside.number,
        "branch": lambda out: out.tanh() if outside.number == 2 else out.sin(),
        "constant": lambda out: out * torch.tensor(outside.number, device=DEVICE),
    }
    change = hooks.get(kind, lambda out: out + outside.tensor)
    model, plain, _ = twins(Gated(), count=3)
    for one in (model, plain):
        one.act.register_forward_hook(lambda _, __, out: change(out))
    x = tokens(12)
    assert_same(step(model, x), step(plain, x))

    y = model(x)
    outside.number = 3.0
    outside.tensor = outside.tensor.add_(1) if kind == "in place" else outside.tensor + 1
    with pytest.raises(RuntimeError, match="something that the block reads has changed"):
        y.sum().backward()


def test_what_the_result_does_not_depend_on_may_differ():
    model, plain, report = twins(Gated(), count=3)
    calls = []

    def log_at_first(_, __, out):
        calls.append(len(calls) or out.norm().shape)

    model.act.register_forward_hook(log_at_first)
    x = tokens(12)
    assert_same(step(model, x), step(plain, x))
    assert support.paths_taken(report) == {"generic"}


def test_forward_sees_that_gradients_are_on():
    model, plain, _ = twins(Gated(), count=3)
    for one in (model, plain):
        one.act.register_forward_hook(lambda _, __, out: out * (1 + torch.is_grad_enabled()))
    x = tokens(12)
    assert_same(step(model, x), step(plain, x))


def observing(block):
    block.up.observer = quantization.FakeQuantize().to(DEVICE)
    block.up.register_forward_hook(lambda up, _, out: up.observer(out))


def averaging_through_data(block):
    block.up.register_buffer("mean", torch.zeros((), device=DEVICE))

    def hook(up, _, out):
        up.mean.data.lerp_(out.detach().mean(), 0.5)
        return out - up.mean

    block.up.register_forward_hook(hook)


def counting(block):
    block.up.seen = 0
    block.up.register_forward_hook(lambda up, _, out: setattr(up, "seen", up.seen + len(out)))


def toggling(block):
    block.up.seen = False
    block.up.register_forward_hook(lambda up, _, out: setattr(up, "seen", not up.seen))


def counting_in_an_object(block):
    block.up.seen = types.SimpleNamespace(sizes=[])
    block.up.register_forward_hook(lambda up, _, out: up.seen.sizes.append(len(out)))


def scaling_by_its_first_input(block):
    def hook(up, _, out):
        return out / vars(up).setdefault("spread", out.detach().std())

    block.up.register_forward_hook(hook)


def drawing_from_its_own_generator(block):
    generator = torch.Generator(DEVICE).manual_seed(3)
    block.up.register_forward_hook(
        lambda _, __, out: out + torch.rand(out.shape, generator=generator, device=DEVICE)
    )


def tossing_pythons_coin(block):
    block.up.register_forward_hook(lambda _, __, out: -out if random.random() < 0.9 else out)


def tossing_numpys_coin(block):
    block.up.register_forward_hook(lambda _, __, out: -out if np.random.rand() < 0.9 else out)


def tossing_its_own_coin(block):
    draw = np.random.default_rng(0).uniform
    block.up.register_forward_hook(lambda _, __, out: out * (1 + (draw() < 0.5)))


def scaling_by_a_count_of_calls(block):
    calls = []
    block.up.register_forward_hook(lambda _, __, out: calls.append(1) or out * float(len(calls)))


def pruned(block):
    prune.l1_unstructured(block.up, "weight", 0.5)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    "effect",
    [
        observing,
        averaging_through_data,
        counting,
        toggling,
        counting_in_an_object,
        scaling_by_its_first_input,
        drawing_from_its_own_generator,
        tossing_pythons_coin,
        tossing_numpys_coin,
        tossing_its_own_coin,
        scaling_by_a_count_of_calls,
        pruned,
    ],
)
def test_a_forward_with_effects_runs_once_and_untiled(effect, checkpointed):
    model, plain, report = twins(Gated(), count=3)
    effect(model)
    effect(plain)

    def run(one, x):
        random.seed(0)
        np.random.seed(0)
        forward = functools.partial(checkpoint, one, use_reentrant=False) if checkpointed else one
        results = step(one, x, forward) | {"next": torch.tensor(random.random() + np.random.rand())}
        return results | {name: one.double() for name, one in one.named_buffers()}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in [tokens(12), tokens(12)][: 1 if effect is scaling_by_its_first_input else 2]:
            assert_same(run(model, x), run(plain, x))
    assert sum("runs untiled" in str(one.message) for one in caught) == 1
    assert getattr(model.up, "seen", None) == getattr(plain.up, "seen", None)
    assert support.paths_taken(report) == {"untiled"}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("child", ["act", "down"])
def test_a_loss_on_what_a_hook_sets_aside(child, count):
    model, plain, _ = twins(Gated(), count=count)

    def with_penalty(one, x):
        aside = []
        with getattr(one, child).register_forward_hook(lambda _, __, out: aside.append(out)):
            return one(x) + sum(out.square().mean() for out in aside)

    x = tokens(12)
    with pytest.warns(UserWarning, match="sets a tensor aside"):
        assert_same(*(step(one, x, functools.partial(with_penalty, one)) for one in (model, plain)))


def test_a_tensor_that_cannot_be_taken_back_raises():
    model, _, _ = twins(Gated(), count=3)
    memory = functools.lru_cache(lambda _: None)
    model.act.register_forward_hook(lambda _, __, out: memory(out))
    with pytest.raises(RuntimeError, match="cannot be taken back"):
        model(tokens(12))


def test_a_block_that_changes_its_input_runs_untiled():
    x = tokens(12)
    expected = 2 * x
    with pytest.warns(UserWarning, match="did not make"):
        y = tilemlp.tiled(lambda tile: tile.mul_(2).sin(), x, (), count=3)
    assert_same({"x": x, "y": y}, {"x": expected, "y": expected.sin()})


class SetsItselfUp(nn.Linear):
    """As bitsandbytes' layers do."""

    is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.is_ready, self.table = True, torch.linspace(1, 2, HIDDEN, device=x.device)
        return super().forward(x * self.table)


def test_a_layer_that_sets_itself_up_is_still_tiled():
    block = Gated()
    block.up = SetsItselfUp(HIDDEN, support.UNITS)
    model, plain, report = twins(copy.deepcopy(block), count=3)
    x = tokens(12)
    assert_same(step(model, x), step(plain, x))
    assert support.paths_taken(report) == {"generic"}


class LiveProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.memories = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.ops.aten.mm.default, torch.ops.aten.empty.memory_format):
            self.memories.append(weakref.ref(result.untyped_storage()))
        return result

    def nbytes(self):
        return sum(memory().nbytes() for memory in self.memories if memory())


@pytest.mark.parametrize("post_norm", [False, True])
@pytest.mark.parametrize("path", ["generated", "generic"])
def test_selective_checkpointing_holds_no_tile(path, post_norm):
    model, plain, _ = twins(block_for(path), count=4)
    saved = [torch.ops.aten.mm.default, torch.ops.aten.empty.memory_format]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    x, weight, held = tokens(400), torch.eye(HIDDEN, device=DEVICE), []

    def region(one, x):
        y = one(x @ weight)
        return y.tanh() if post_norm else y

    def forward(x):
        with LiveProducts() as live:
            y = checkpoint(region, model, x, use_reentrant=False, context_fn=contexts)
        held.append(live.nbytes())
        return y

    assert_same(step(model, x, forward), step(plain, x, functools.partial(region, plain)))
    assert held == [x.nbytes]  # the product before the MLP
