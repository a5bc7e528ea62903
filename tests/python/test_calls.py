"""Inputs that other MLP kernels got wrong, on both paths."""

import copy
import threading

import pytest
import support
import tilemlp
import torch
from support import DEVICE, HIDDEN, UNITS, Gated, assert_same, block_for, step, tokens, twins
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

both_paths = pytest.mark.parametrize("path", ["generated", "generic"])


@both_paths
@pytest.mark.parametrize("shape", [(2, 7), (5,), (0,), (2, 0), (), (2, 3, 4)])
@pytest.mark.parametrize("count", [1, 3, 8])
def test_any_shape_in_any_number_of_tiles(path, shape, count):
    model, plain, report = twins(block_for(path), count=count)
    x = tokens(*shape)
    assert_same(step(model, x), step(plain, x))
    assert support.paths_taken(report) == {path}


@both_paths
def test_strided_input_and_broadcast_dy(path):
    model, plain, _ = twins(block_for(path), rows=4)
    stored = torch.randn(HIDDEN, 7, 2, device=DEVICE)
    results = []
    for one in (model, plain):
        source = stored.clone().requires_grad_()
        one(source.transpose(0, 2)).sum().backward()
        results.append({"dx": source.grad, **support.gradients(one)})
    assert_same(*results)


@both_paths
@pytest.mark.parametrize("trained", ["x", "weights", "up", "down"])
def test_only_the_wanted_gradients(path, trained):
    block = block_for(path)
    for name, param in block.named_parameters():
        param.requires_grad_(trained == "weights" or name.startswith(trained))
    model, plain, _ = twins(block, rows=4)
    x, wants_dx = tokens(9), trained == "x"
    assert_same(step(model, x, wants_dx=wants_dx), step(plain, x, wants_dx=wants_dx))


def test_unwanted_gradients_are_not_planned(monkeypatch):
    from tilemlp import _capi

    model, _, _ = twins(Gated())
    model.gate.requires_grad_(False)
    calls, backward = [], _capi.Plan.backward
    monkeypatch.setattr(_capi.Plan, "backward", lambda p, a: (calls.append(a), backward(p, a)))
    step(model, tokens(9), wants_dx=False)
    (args,) = calls
    assert args.dx is None
    assert {param.name for param in _capi.Param if args.grads[param]} == {"UP", "DOWN"}


@both_paths
def test_each_gradient_arrives_once(path):
    model, plain, _ = twins(block_for(path), count=4)
    arrivals = []
    for one in (model, plain):
        for param in filter(lambda p: p.requires_grad, one.parameters()):
            param.register_hook(lambda grad: 2 * grad)
            param.register_post_accumulate_grad_hook(arrivals.append)
    x = tokens(16)
    assert_same(step(model, x), step(plain, x))
    assert len(arrivals) == len(set(arrivals)) > 0


@both_paths
def test_two_forwards_then_both_backwards_twice(path):
    model, plain, _ = twins(block_for(path), rows=4, keep="all")
    inputs, results = [tokens(5), tokens(13)], []
    for one in (model, plain):
        losses = [one(x).add_(x).square().sum() for x in inputs]  # y may be written in place
        for loss in losses * 2:
            loss.backward(retain_graph=True)
        results.append(support.gradients(one))
    assert_same(*results)


@both_paths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_autocast_reaches_backward(path, dtype, checkpointed):
    model, plain, _ = twins(block_for(path), rows=128)
    x = tokens(2, 150)

    def under_autocast(one):
        def forward(x):
            with torch.autocast(DEVICE, dtype):
                return checkpoint(one, x, use_reentrant=False) if checkpointed else one(x)

        return step(one, x, forward)

    support.assert_as_exact(under_autocast(model), under_autocast(plain), step(plain, x))


@both_paths
@pytest.mark.parametrize(("scale", "overflows"), [(2.0**4, False), (2.0**14, True)])
def test_an_overflow_reaches_the_scaler(path, scale, overflows):
    """At the larger scale dy is still finite, so the overflow happens inside the layer."""
    for model in twins(block_for(path), rows=8)[:2]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=scale)
        with torch.autocast(DEVICE, torch.float16):
            loss = model(30 * tokens(20)).float().sum()
        scaler.scale(loss / (1 if overflows else 100)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale() < scale) == overflows
        assert all(param.isfinite().all() for param in model.parameters())


@both_paths
def test_rounding_does_not_grow_with_tiles(path):
    block = block_for(path).bfloat16().requires_grad_()
    model, plain, _ = twins(block, count=256)
    x = tokens(1024, dtype=torch.bfloat16)
    exact = step(copy.deepcopy(plain).double(), x.double())
    support.assert_as_exact(step(model, x), step(plain, x), exact)


def test_unaligned_views_of_one_buffer():
    """As FSDP1 hands them over."""
    weights = [param.detach() for param in Gated().to(DEVICE, torch.bfloat16).parameters()]
    flat = torch.cat([weights[0].new_zeros(1), *(weight.flatten() for weight in weights)])
    views = [v.view_as(w) for v, w in zip(flat[1:].chunk(3), weights, strict=True)]
    x = tokens(200, dtype=torch.bfloat16)
    results = []
    for gate, up, down in (views, weights):
        layer = nn.ParameterDict({"gate": gate, "up": up, "down": down})
        results.append(step(layer, x, lambda x, layer=layer: tilemlp.mlp(x, **layer)))
    assert_same(*results, limit=0)


def test_tied_weights_stay_tied():
    block = Gated()
    block.gate.weight = block.up.weight
    model, plain, report = twins(block, rows=4)
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))
    assert model.gate.weight is model.up.weight
    assert support.paths_taken(report) == {"generated"}


def test_an_input_that_outlived_a_transform():
    leaked, x = [], tokens(9)
    torch.func.grad(lambda x: (leaked.append(2 * x), x.sum())[1])(x)
    model, plain, report = twins(Gated())
    assert_same({"y": model(leaked[0])}, {"y": plain(2 * x)})
    assert support.paths_taken(report) == {"generated"}


def test_a_bias_on_only_one_layer():
    layers = nn.Linear(HIDDEN, UNITS), nn.GELU("tanh"), nn.Linear(UNITS, HIDDEN, bias=False)
    model, plain, report = twins(nn.Sequential(*layers))
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))
    assert support.paths_taken(report) == {"generated"}


def test_threads_share_a_bundle():
    model, plain, _ = twins(Gated(), rows=64)
    inputs, results = [tokens(600 + i) for i in range(4)], {}

    def work(index, own):
        results[index] = [step(own, inputs[index]) for _ in range(5)][-1]

    threads = [threading.Thread(target=work, args=[i, copy.deepcopy(model)]) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, x in enumerate(inputs):
        assert_same(results[index], step(plain, x))


def test_the_module_and_the_function():
    model = tilemlp.MLP(HIDDEN, UNITS, "gelu_tanh", gated=False, bias=True, device=DEVICE, rows=4)
    up, down, x = model.up_proj, model.down_proj, tokens(9)
    expected = step(model, x, lambda x: down(functional.gelu(up(x), approximate="tanh")))
    actual = step(model, x)
    assert_same(actual, expected)
    assert model.forward.__self__.calls["generated"] == 1
    tensors = {"up": up.weight, "down": down.weight, "up_bias": up.bias, "down_bias": down.bias}
    by_function = step(model, x, lambda x: tilemlp.mlp(x, **tensors, activation="gelu_tanh"))
    assert_same(by_function, expected)


def test_a_formula_as_the_activation():
    m, x = Gated().to(DEVICE), tokens(9)
    weights = {name: getattr(m, name).weight for name in ("gate", "up", "down")}
    assert_same(
        step(m, x, lambda x: tilemlp.mlp(x, **weights, activation=support.CLAMPED)),
        step(m, x, lambda x: m.down(functional.silu(m.gate(x).clamp(max=0.5)) * (m.up(x) + 1))),
    )


@pytest.mark.skipif(DEVICE != "cuda", reason="streams and the allocator's peak need a GPU")
class TestOnTheGpu:
    def test_work_follows_the_current_stream(self):
        model, plain, _ = twins(Gated().bfloat16())
        x = tokens(1000, dtype=torch.bfloat16)
        expected = step(model, x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(200_000_000)
            actual = step(model, late.copy_(x))
        torch.cuda.synchronize()
        assert_same(actual, expected, limit=0)
        exact = step(copy.deepcopy(plain).double(), x.double())
        support.assert_as_exact(actual, step(plain, x), exact)

    def test_the_budget_bounds_the_peak(self):
        budget = 400_000
        model, _, _ = twins(Gated().bfloat16(), budget=budget)
        x = tokens(4096, dtype=torch.bfloat16).requires_grad_()
        dy = torch.ones_like(x)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        y = model(x)
        grads = torch.autograd.grad(y, [x, *model.parameters()], dy)
        results = sum(tensor.nbytes for tensor in (y, *grads))
        assert torch.cuda.max_memory_allocated() - before - results <= budget + 512  # its rounding
