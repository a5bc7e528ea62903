"""What only the generic path has to get right: replaying a stranger's forward."""

import copy

import pytest
import support
import tilemlp
import torch
from support import (
    DEVICE,
    HIDDEN,
    UNITS,
    Gated,
    assert_same,
    step,
    tokens,
    twins,
    with_lora,
    with_tiled_lora,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def tile_by_tile(block, count):
    """Plain autograd over the same tiles, which so draws the same masks."""
    return lambda x: torch.cat([block(tile) for tile in x.chunk(count)])


def seeded_step(model, x, forward):
    torch.manual_seed(5)
    return step(model, x, forward) | {"next draw": torch.rand(4, device=DEVICE)}


def inner_dropout():
    layers = nn.Linear(HIDDEN, UNITS), nn.GELU("tanh"), nn.Dropout(0.5), nn.Linear(UNITS, HIDDEN)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    "build", [lambda: with_tiled_lora(Gated(), lora_dropout=0.5), inner_dropout]
)
def test_backward_sees_the_masks_of_forward(build, checkpointed):
    model, plain, report = twins(build(), count=3)

    def forward(x):
        y = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
        return y * torch.rand_like(y)

    def reference(x):
        y = tile_by_tile(plain, 3)(x)
        return y * torch.rand_like(y)

    x = tokens(12)
    assert_same(seeded_step(model, x, forward), seeded_step(plain, x, reference))
    assert (report.generic, support.paths_taken(report)) == ([""], {"generic"})


def test_an_idle_dropout_needs_no_generic_path():
    model, plain, report = twins(inner_dropout().eval())
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))
    assert support.paths_taken(report) == {"generated"}


def test_backward_sees_the_switches_of_forward():
    model, plain, _ = twins(with_tiled_lora(Gated(), lora_dropout=0.5), count=3)

    def switch(block, on):
        for layer in (block.gate, block.up):
            layer.enable_adapters(on)
        block.train(on)

    def switched_off(block):
        def forward(x):
            switch(block, False)
            y = block(x)
            switch(block, True)
            return y

        return forward

    x = tokens(12)
    assert_same(step(model, x, switched_off(model)), step(plain, x, switched_off(plain)))
    assert model.training
    assert not model.gate.disable_adapters


def test_fp32_adapters_on_a_bf16_base():
    block = with_tiled_lora(Gated().bfloat16())
    for param in filter(lambda p: p.requires_grad, block.parameters()):
        param.data = param.data.float()
    model, plain, _ = twins(block, count=8)
    x = tokens(256, dtype=torch.bfloat16)
    exact = step(copy.deepcopy(plain).double(), x.double())
    support.assert_as_exact(step(model, x), step(plain, x), exact)


def test_dora_needs_the_value_of_the_last_product():
    model, plain, _ = twins(with_lora(Gated(), use_dora=True), count=3)
    x = tokens(12)
    assert_same(step(model, x), step(plain, x))


@pytest.mark.host
def test_lora_does_not_recompute_the_last_product():
    model, _, report = twins(with_tiled_lora(Gated()), count=3)
    with FlopCounterMode(display=False) as counter:
        step(model, tokens(12))
    adapters = 12 * 2 * 12 * 4 * (HIDDEN + UNITS)  # three of them, each at four times its forward
    assert counter.get_total_flops() == 8 * (2 * 12 * HIDDEN * UNITS) + adapters
    assert support.paths_taken(report) == {"generic"}


class Int8Linear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)
        codes = (self.weight * 500).round().to(torch.int8)
        self.weight = nn.Parameter(codes, requires_grad=False)

    def forward(self, x):
        return x @ (self.weight.to(x.dtype) / 500).T


def test_quantised_linears():
    block = Gated()
    block.gate, block.down = Int8Linear(HIDDEN, UNITS), Int8Linear(UNITS, HIDDEN)
    model, plain, report = twins(block, rows=5)
    x = tokens(12)
    assert_same(step(model, x), step(plain, x))
    assert "Int8Linear" in str(report)


@pytest.mark.parametrize("child", ["gate", "act", "down"])
def test_a_hook_that_comes_and_goes(child):
    model, plain, report = twins(Gated(), rows=5)
    hooks = [
        getattr(one, child).register_forward_hook(lambda _, __, out: out.tanh())
        for one in (model, plain)
    ]
    x = tokens(12)
    assert_same(step(model, x), step(plain, x))
    for hook in hooks:
        hook.remove()
    assert_same(step(model, x), step(plain, x))
    assert report.calls == {"": {"generated": 1, "generic": 1, "untiled": 0}}


def test_weights_lent_for_one_forward():
    model, plain, _ = twins(with_tiled_lora(Gated()), rows=5)
    lent, x = nn.ParameterList(2 * p.detach() for p in model.parameters()), tokens(12)
    table = dict(zip(dict(model.named_parameters()), lent, strict=True))
    assert_same(
        step(lent, x, lambda x: torch.func.functional_call(model, table, x)),
        step(lent, x, lambda x: torch.func.functional_call(plain, table, x)),
    )


@pytest.mark.parametrize(
    ("options", "sizes"),
    [({"rows": 4}, [4, 3, 3]), ({"count": 2}, [5, 5]), ({"budget": "12KiB"}, [5, 5]), ({}, [10])],
)
def test_tiled_takes_a_closure(options, sizes):
    owner, seen = nn.Linear(HIDDEN, 3).to(DEVICE), []

    def block(x):
        seen.append(x.shape[:-1].numel())
        return (x @ owner.weight.T).sin() + owner.bias

    x, params = tokens(2, 5), [owner.weight, owner.bias, owner.weight]
    actual = step(owner, x, lambda x: tilemlp.tiled(block, x, params, **options))
    assert seen == sizes * 2
    assert_same(actual, step(owner, x, block))


def test_tiled_finds_a_modules_parameters():
    block, x = Gated().to(DEVICE), tokens(9)
    for fn in (block, block.forward):
        actual = step(block, x, lambda x, fn=fn: tilemlp.tiled(fn, x, count=2))
        assert_same(actual, step(block, x))


def test_tiled_refuses_what_it_would_get_wrong():
    block, x = Gated().to(DEVICE), tokens(9).requires_grad_()
    with pytest.raises(RuntimeError, match="not among its parameters"):
        tilemlp.tiled(lambda x: block(x), x, [block.up.weight]).sum().backward()
    with pytest.raises(ValueError, match="a row for each token"):
        tilemlp.tiled(lambda x: x.sum(0), x, ())
    with pytest.raises(TypeError, match="params"):
        tilemlp.tiled(torch.sin, x)


def test_tiled_misses_no_gradient_and_counts_none_twice():
    weight = torch.randn(HIDDEN, HIDDEN, device=DEVICE, requires_grad=True)
    x, derived, (first, second) = tokens(9), weight.T, weight.chunk(2)
    with pytest.raises(RuntimeError, match="not among its parameters"):
        tilemlp.tiled(lambda x: x @ weight, x, (), count=3)
    with pytest.raises(RuntimeError, match="not among its parameters"):
        tilemlp.tiled(lambda x: x @ (first + second).T, x, [first], count=3).sum().backward()

    def block(x):
        return (x @ weight).tanh() @ derived

    with pytest.raises(RuntimeError, match="computed from another"):
        tilemlp.tiled(block, x, [weight, derived], count=3).sum().backward()
    (actual,) = torch.autograd.grad(tilemlp.tiled(block, x, [weight], count=3).sum(), weight)
    (expected,) = torch.autograd.grad(block(x).sum(), weight)
    assert support.error(actual, expected) <= 1e-5


def test_a_hook_after_the_last_product_sees_its_value():
    block = inner_dropout().append(nn.Identity()).eval()
    block[-1].register_forward_hook(lambda _, __, out: out.tanh())
    model, plain, _ = twins(block, rows=5)
    x = tokens(12)
    assert_same(step(model, x), step(plain, x))
