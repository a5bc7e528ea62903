"""`tilemlp.experts` against a loop over the tokens."""

from functools import partial

import pytest
import tilemlp
import torch
from routed import one_by_one, results, routing, swiglu
from support import COUNT, DEVICE, HIDDEN, TOP_K, WIDTH, assert_as_exact, assert_same, tokens
from tilemlp._building import cache
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def stack(*shape):
    return (torch.randn(COUNT, *shape) / 8).to(DEVICE)


def problem(count, dtype=torch.float32):
    index, weights = routing(count)
    inputs = {"x": tokens(count), "weights": weights}
    inputs |= {"gate_up": stack(2 * WIDTH, HIDDEN), "down": stack(HIDDEN, WIDTH)}
    return index, {name: one.to(dtype) for name, one in inputs.items()}


def layer(index, **options):
    return lambda x, weights, **stacks: tilemlp.experts(x, index, weights, **stacks, **options)


def reference(index, inputs, expert=swiglu, dtype=None):
    def function(x, weights, **stacks):
        return one_by_one(x, index, weights, expert, *stacks.values())

    return results(function, **{name: one.to("cpu", dtype) for name, one in inputs.items()})


@pytest.mark.parametrize(
    "options", [{}, {"rows": 16}, {"count": 3}, {"budget": "40MiB"}, {"keep": "all", "rows": 16}]
)
def test_every_policy(options):
    index, inputs = problem(37)
    assert_same(results(layer(index, **options), **inputs), reference(index, inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_tokens_give_gradients_of_zero(dtype):
    index, inputs = problem(0, dtype)
    found = results(layer(index), **inputs)
    assert found["y"].shape == (0, HIDDEN)
    for name, tensor in inputs.items():
        assert found[name].equal(torch.zeros_like(tensor)), name


@pytest.mark.parametrize("count", [1, 150])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_exact_as_pytorch(count, autocast):
    index, inputs = problem(count, torch.bfloat16)
    given = {name: one.float() if autocast else one for name, one in inputs.items()}
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        found = results(layer(index), **given)
    assert [found[name].dtype for name in given] == [one.dtype for one in given.values()]
    found = {name: one.bfloat16() for name, one in found.items()}
    assert_as_exact(found, reference(index, inputs), reference(index, inputs, dtype=torch.float64))


def test_an_index_out_of_range_adds_nothing_and_one_given_twice_counts_twice():
    index, inputs = problem(8)
    index[:5, 0] = torch.tensor([-1, COUNT, 2**31 - 1, 2**32, 1 - 2**32])  # 0 and 1 in 32 bits
    index[5], index[6] = COUNT, 3
    found = results(layer(index), **inputs)
    assert_same(found, reference(index, inputs))
    assert not any(one.any() for one in (found["y"][5], found["x"][5], found["weights"][:6, 0]))


def test_tokens_on_two_axes_and_a_strided_routing():
    index, inputs = problem(12)
    expected = reference(index, inputs)
    index = index.to(torch.uint8).T.contiguous().T.unflatten(0, (3, 4))
    inputs |= {name: inputs[name].unflatten(0, (3, 4)) for name in ("x", "weights")}
    found = results(layer(index), **inputs)
    found |= {name: found[name].flatten(0, 1) for name in ("y", "x", "weights")}
    assert_same(found, expected)


@pytest.mark.host
def test_separate_weights_with_one_bias():
    def expert(x, gate, up, up_bias, down):
        return (functional.gelu(x @ gate) * (x @ up + up_bias)) @ down

    index, weights = routing(9)
    inputs = {"x": tokens(9), "weights": weights, "gate": stack(HIDDEN, 5), "up": stack(HIDDEN, 5)}
    inputs |= {"up_bias": stack(5), "down": stack(5, HIDDEN)}
    ours = layer(index, activation="gelu", weight_order="in_out")
    assert_same(results(ours, **inputs), reference(index, inputs, expert))


def test_a_checkpoint_that_it_ends_does_not_run_it_again(c_calls):
    index, inputs = problem(20)
    found = results(partial(checkpoint, layer(index), use_reentrant=False), **inputs)
    assert [name for name, _ in c_calls] == ["forward", "backward"]
    assert_same(found, reference(index, inputs))


@pytest.mark.parametrize("keep", [None, "all"])
def test_one_graph_serves_every_length(keep, c_calls):
    def function(index, x, weights, gate_up, down):
        return tilemlp.experts(x, index, weights, gate_up=gate_up, down=down, keep=keep)

    torch._dynamo.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for count, stance in ((9, "default"), (11, "default"), (23, "fail_on_recompile")):
        index, inputs = problem(count)
        with torch.compiler.set_stance(stance):
            found = results(partial(compiled, index), **inputs)
        assert_same(found, reference(index, inputs))
        assert c_calls[-1] == ("backward", count * TOP_K if keep else 0)


def test_a_hundred_token_counts_compile_nothing_again(monkeypatch):
    index, inputs = problem(100, torch.bfloat16)
    whole = results(layer(index), **inputs)
    monkeypatch.setattr(cache, "library_for", lambda *_: pytest.fail("it looked for a bundle"))
    for count in range(1, 101):
        first = {name: inputs[name][:count] for name in ("x", "weights")}
        found = results(layer(index[:count]), **inputs | first)
        assert_same({"y": found["y"]}, {"y": whole["y"][:count]}, limit=1e-2)


def test_operations_are_counted_for_each_routed_row():
    index, inputs = problem(10)
    with FlopCounterMode(display=False) as counter:
        results(layer(index), **inputs)
    assert counter.get_total_flops() == 11 * 2 * 10 * TOP_K * HIDDEN * WIDTH


@pytest.mark.skipif(DEVICE == "cpu", reason="a CUDA graph needs a GPU")
def test_a_cuda_graph_follows_a_new_routing():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only the fused path can be captured")
    index, inputs = problem(300, torch.bfloat16)
    leaves = [one.requires_grad_() for one in inputs.values()]
    dy = torch.randn_like(inputs["x"])

    def both_passes():
        y = layer(index)(**inputs)
        return [y.detach(), *torch.autograd.grad(y, leaves, dy)]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both_passes()
    with torch.cuda.graph(graph, stream=stream):
        captured = both_passes()
    index.copy_(COUNT - 1 - routing(300, seed=1)[0])
    graph.replay()
    assert all(map(torch.equal, captured, both_passes()))


def empty(*shape, dtype=None):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            lambda: {"index": empty(3, TOP_K, dtype=int)},
            r"a row for each token.*\(3, 2\), \(4, 2\)",
        ),
        (lambda: {"index": empty(4, TOP_K)}, "index must hold integers"),
        (lambda: {"index": empty(4, 33, dtype=int), "weights": empty(4, 33)}, "goes to 33 experts"),
        (lambda: {"index": torch.zeros(4, TOP_K, dtype=int, device="meta")}, "index is on meta"),
        (lambda: {"weights": None}, "weights is a NoneType"),
        (lambda: {"gate_up": empty(COUNT - 1, 2 * WIDTH, HIDDEN)}, r"gate_up has shape \(5, 64"),
        (lambda: {"down": empty(HIDDEN, WIDTH)}, "down must be a matrix for each expert"),
        (lambda: {"down": empty(1025, HIDDEN, 1)}, "there are 1025 experts"),
        (lambda: {"gate_up": None}, "give gate_up, or gate and up, or up alone, not none"),
        (lambda: {"up": empty(1)}, "not gate_up and up"),
        (lambda: {"up_bias": empty(1)}, "up has a bias, but is None"),
        (lambda: {"layout": "separate"}, 'layout is "stacked" or "interleaved"'),
        (lambda: {"weight_order": "rows"}, 'weight_order is "out_in" or "in_out"'),
    ],
)
def test_a_mistake_is_named(changes, message):
    index, inputs = problem(4)
    with pytest.raises(ValueError, match=message):
        tilemlp.experts(**{"index": index} | inputs | changes())


def test_a_list_of_weights_is_named():
    index, inputs = problem(4)
    with pytest.raises(TypeError, match="it was given a list"):
        tilemlp.experts(index=index, **inputs | {"down": list(inputs["down"])})


def test_too_small_a_budget_is_named():
    index, inputs = problem(40)
    with pytest.raises(RuntimeError, match="budget"):
        layer(index, budget=64)(**inputs)
