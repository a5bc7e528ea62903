"""A patched model is still an ordinary module, and what cannot work says why."""

import copy
import io

import pytest
import support
import tilemlp
import torch
from support import DEVICE, Gated, assert_same, block_for, step, tokens, twins
from torch.autograd import forward_ad

both_paths = pytest.mark.parametrize("path", ["generated", "generic"])


def test_patch_and_unpatch_leave_no_trace():
    model = torch.nn.Sequential(Gated()).to(DEVICE)

    def description():
        params = [(name, id(param)) for name, param in model.named_parameters()]
        return params, list(model.state_dict()), repr(model), torch.get_rng_state().tolist()

    before, attributes = description(), set(vars(model[0]))
    first, second = tilemlp.patch(model), tilemlp.patch(model, rows=2)
    assert description() == before
    model(tokens(3))
    tilemlp.unpatch(model)
    model(tokens(3))
    assert set(vars(model[0])) == attributes
    assert (first.calls["0"]["generated"], second.calls["0"]["generated"]) == (0, 1)


@both_paths
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(path, mode):
    model, plain, report = twins(block_for(path), rows=16, keep="all")
    with mode():
        for x in (tokens(1), tokens(2, 50)):
            y = model(x=x)
            assert not y.requires_grad
            assert_same({"y": y}, {"y": plain(x)})
    assert report.calls[""][path] == 2


def test_to_another_type():
    model, plain, report = twins(Gated().bfloat16(), rows=4)
    x = tokens(9)
    assert_same(step(model.float(), x), step(plain.float(), x))
    assert_same(step(model.double(), x.double()), step(plain.double(), x.double()), limit=1e-12)
    assert model.to("meta")(x.to("meta", torch.float64)).shape == x.shape
    assert report.calls[""] == {"generated": 1, "generic": 1, "untiled": 0}


def pickled(model):
    stream = io.BytesIO()
    torch.save(model, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_and_uses_its_own_weights(duplicate):
    model, plain, report = twins(Gated(), rows=4)
    second, x = duplicate(model), tokens(9)
    torch.nn.init.zeros_(model.up.weight)
    assert_same(step(second, x), step(plain, x))
    assert (second.forward.__self__.calls["generated"], support.paths_taken(report)) == (1, set())


def test_inductor_with_changing_lengths():
    model, plain, report = twins(Gated(), rows=8)
    model.gate.requires_grad_(False)
    plain.gate.requires_grad_(False)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for index, length in enumerate((7, 12, 30)):
        x = tokens(2, length)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same(step(model, x, compiled), step(plain, x))
    assert report.calls[""]["generated"] == 3


def test_compiling_the_function_under_autocast():
    m, x = Gated().to(DEVICE), tokens(200)

    def forward(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return tilemlp.mlp(x, gate=m.gate.weight, up=m.up.weight, down=m.down.weight, rows=128)

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    assert_same(step(m, x, compiled), step(m, x, forward), limit=0)


def test_the_generic_path_breaks_the_graph_and_still_tiles():
    model, plain, report = twins(block_for("generic"), rows=4)
    x = tokens(9)
    assert_same(step(model, x, torch.compile(model, backend="aot_eager")), step(plain, x))
    assert support.paths_taken(report) == {"generic"}


@pytest.mark.host
def test_an_exported_graph_has_the_modules_own_forward():
    model, plain, _ = twins(Gated())
    exported, x = torch.export.export(model, (tokens(9),)), tokens(9)
    assert "tilemlp" not in str(exported.graph)
    assert exported.module()(x).equal(plain(x))


def test_torch_func_runs_untiled_with_one_warning():
    model, plain, report = twins(Gated())
    x = tokens(3, 4)
    with pytest.warns(UserWarning, match="torch.func") as caught:
        results = [torch.func.vmap(model)(x) for _ in range(2)]
    assert len(caught) == 1
    assert_same({"y": results[1]}, {"y": plain(x)})
    assert support.paths_taken(report) == {"untiled"}


@both_paths
def test_a_second_derivative_is_refused(path):
    model, _, _ = twins(block_for(path))
    x = tokens(3).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


@both_paths
def test_a_weight_changed_before_backward_is_noticed(path):
    model, _, _ = twins(block_for(path))
    y = model(tokens(3))
    with torch.no_grad():
        list(model.parameters())[-1].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"compute": "fp4"}, ValueError, "compute.*fp8"),
        ({"rows": 4, "count": 2}, ValueError, "not rows and count"),
        ({"rows": 0}, ValueError, "rows"),
        ({"count": 1.5}, ValueError, "count"),
        ({"rows": True}, TypeError, "rows cannot be a bool"),
        ({"budget": "1G"}, ValueError, "ambiguous"),
        ({"budget": -1}, ValueError, "budget"),
        ({"keep": "most"}, ValueError, "keep"),
    ],
)
def test_bad_options_change_nothing(options, kind, words):
    model = Gated()
    with pytest.raises(kind, match=words):
        tilemlp.patch(model, **options)
    assert "forward" not in vars(model)


@both_paths
def test_a_budget_too_small_says_what_is_needed(path):
    model, _, _ = twins(block_for(path), budget=100)
    with pytest.raises((RuntimeError, ValueError), match=r"100 bytes is too small.* needs"):
        model(tokens(9))


def test_bad_tensors_never_reach_c():
    m, x = Gated().to(DEVICE), tokens(3)
    good = {"gate": m.gate.weight, "up": m.up.weight, "down": m.down.weight}
    freed = m.up.weight.detach().clone()
    freed.untyped_storage().resize_(0)
    for changes, kind, words in [
        ({"x": x[:, 1:]}, ValueError, "hidden size is 64"),
        ({"up": m.down.weight}, ValueError, r"up has shape \(64, 160\)"),
        ({"up": m.up.weight.to("meta")}, ValueError, "on meta"),
        ({"down_bias": x[0, 1:]}, ValueError, "down_bias has shape"),
        ({"up": m.up.weight.half()}, TypeError, "without autocast"),
        ({"x": x.double()}, TypeError, "float64"),
        ({"up": freed}, RuntimeError, "has no memory"),
        ({"activation": "sliu"}, ValueError, 'did you mean "silu"'),
    ]:
        with pytest.raises(kind, match=words):
            tilemlp.mlp(**({"x": x} | good | changes))


def test_forward_mode_keeps_its_tangent_or_is_refused():
    model, plain, _ = twins(Gated().requires_grad_(False), count=2)
    with forward_ad.dual_level():
        x = forward_ad.make_dual(tokens(5), tokens(5))
        expected = forward_ad.unpack_dual(plain(x))._asdict()
        with pytest.warns(UserWarning, match="untiled"):
            assert_same(forward_ad.unpack_dual(model(x))._asdict(), expected)
        assert_same(forward_ad.unpack_dual(tilemlp.tiled(plain, x, count=2))._asdict(), expected)
        with pytest.raises(RuntimeError, match="forward-mode"):
            tilemlp.mlp(x, gate=plain.gate.weight, up=plain.up.weight, down=plain.down.weight)
