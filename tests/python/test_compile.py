"""torch.compile, FlopCounterMode, and calls of one token."""

import copy
import types

import pytest
import support
import torch
from support import DEVICE, HIDDEN, UNITS, Gated, assert_same, block_for, step, tokens, twins
from test_models import build
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


@pytest.fixture(autouse=True)
def forget_graphs():
    torch._dynamo.reset()


def counting_backend(graphs):
    def backend(graph, inputs):
        graphs.append(inputs)
        return graph.forward

    return backend


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(HIDDEN), mlp

    def forward(self, x):
        return x + self.mlp(self.norm(x))


@pytest.mark.parametrize("kind", ["own", "llama"])
def test_like_blocks_share_one_graph(kind):
    mlp = Gated() if kind == "own" else build("llama").model.layers[0].mlp
    blocks = nn.Sequential(*(Block(copy.deepcopy(mlp)) for _ in range(12)))
    for index, block in enumerate(blocks):
        block.mlp.layer_idx = index
        nn.init.normal_(next(block.mlp.parameters()), std=0.1)
    model, plain, report = twins(blocks)
    graphs = []
    backend = counting_backend(graphs)
    for block in model:
        block.compile(backend=backend, fullgraph=True)
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))
    assert len(graphs) == 1
    assert [calls["generated"] for calls in report.calls.values()] == [1] * 12
    assert {one.device.type for one in graphs[0] if isinstance(one, torch.Tensor)} == {DEVICE}


def test_like_blocks_on_the_generic_path_are_compiled_once():
    model, plain, report = twins(nn.Sequential(*(Block(Gated()) for _ in range(3))).double())
    for block in model:
        block.compile(backend="eager")
    x = tokens(9, dtype=torch.float64)
    step(model[0], x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(step(model[1:], x), step(plain[1:], x))
    assert support.paths_taken(report) == {"generic"}


def test_a_compiled_module_follows_changes():
    class Scaled(Gated):
        def forward(self, x):
            return self.config.factor * Gated.forward(self, x)

    block = Scaled()
    block.config = types.SimpleNamespace(factor=1.0)
    model, plain, report = twins(block)
    compiled, x = torch.compile(model, backend="eager", fullgraph=True), tokens(9)
    assert_same(step(model, x, compiled), step(plain, x))
    model.config.factor = plain.config.factor = 3.0
    assert_same(step(model, x, compiled), step(plain, x))
    Scaled.forward = lambda self, x: -Gated.forward(self, x)
    assert_same(step(model, x, compiled), step(plain, x))
    assert report.calls[""]["generated"] == 3


@pytest.mark.parametrize(("keep", "rows"), [("all", [20, 33]), ("10KB", [7, 7])])
def test_keep_under_compile(c_calls, keep, rows):
    model, plain, report = twins(Gated(), rows=8, keep=keep)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for index, x in enumerate([tokens(20), tokens(33)]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same(step(model, x, compiled), step(plain, x))
    assert c_calls == [(name, kept) for kept in rows for name in ("forward", "backward")]
    assert "keep" not in str(report)


@pytest.mark.parametrize("path", ["generated", "generic"])
def test_the_report_says_where_keep_has_no_effect(c_calls, path):
    model, _, report = twins(block_for(path), keep="all")
    replayed = lambda x: checkpoint(model, x, use_reentrant=False)  # noqa: E731
    compiled = torch.compile(replayed, backend="aot_eager")
    step(model, tokens(20), compiled if path == "generated" else replayed)
    assert not any(kept for _, kept in c_calls)
    where = "inside a compiled checkpoint" if path == "generated" else "on the generic path"
    assert str(report).endswith(f"keep has no effect {where}")


@pytest.mark.skipif(DEVICE != "cuda", reason="CUDA graphs need a GPU")
def test_cuda_graphs():
    model, plain, report = twins(nn.Sequential(Block(Gated()), Block(Gated())))
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = tokens(40)
        assert_same(step(model, x, compiled), step(plain, x))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    assert [calls["generated"] for calls in report.calls.values()] == [4, 4]


@pytest.mark.parametrize(
    ("how", "keep", "trained", "products"),
    [
        ("eager", "none", True, 11),
        ("eager", "all", True, 9),
        ("eager", "none", False, 8),
        ("eager", "all", False, 6),
        ("checkpoint", "none", True, 11),
        ("operator", "none", True, 11),
        ("operator", "all", False, 6),
    ],
)
def test_the_flop_counter_sees_every_product(how, keep, trained, products):
    model, _, report = twins(Gated().requires_grad_(trained), rows=8, keep=keep)
    counter, x = FlopCounterMode(display=False), tokens(20)

    def backend(graph, _):
        def run(*inputs):
            with counter:
                results = graph(*inputs)
                results[0].sum().backward()
            return results

        return run

    if how == "operator":
        torch.compile(model, backend=backend, fullgraph=True)(x.requires_grad_())
    else:
        replayed = lambda x: checkpoint(model, x, use_reentrant=False)  # noqa: E731
        with counter:
            step(model, x, replayed if how == "checkpoint" else model)
    assert counter.get_total_flops() == products * 2 * 20 * HIDDEN * UNITS
    assert support.paths_taken(report) == {"generated"}


@pytest.mark.parametrize("path", ["generated", "generic"])
def test_decoding_runs_the_modules_own_forward(c_calls, path):
    model, plain, report = twins(block_for(path))
    with torch.no_grad():
        for x in (tokens(1), tokens(8, 1)):
            assert model(x).equal(plain(x))
        assert not c_calls
        model(tokens(1000, 1))
    assert len(c_calls) == (path == "generated")
    assert f"calls: 3 {path}, of which 2 decoded" in str(report)
