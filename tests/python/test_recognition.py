"""A look-alike never gets the wrong formula, and the report says what happened."""

import random
import types

import pytest
import support
import tilemlp
import torch
from support import HIDDEN, UNITS, Gated, assert_same, step, tokens, twins
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.host


def variant(forward, **parts):
    block = type("Variant", (Gated,), {"forward": forward})()
    for name, part in parts.items():
        setattr(block, name, part)
    return block


def value(m, x):
    return m.act(m.gate(x)) * m.up(x)


def clamp_in_fp16(m, x):
    units = value(m, x)
    return m.down(units.clamp(-6e4, 6e4) if units.dtype == torch.float16 else units)


LOOK_ALIKES = {
    "output cap": lambda: variant(lambda m, x: m.down(value(m, x)).clamp(max=1e9)),
    "input cap": lambda: variant(lambda m, x: m.down(value(m, x.clamp(max=1e9)))),
    "fp32 result": lambda: variant(lambda m, x: m.down(value(m, x)).float()),
    "down twice": lambda: variant(lambda m, x: m.down(value(m, x)) * m.down(m.up(x))),
    "clamp in fp16": lambda: variant(clamp_in_fp16),
    "norm": lambda: variant(lambda m, x: m.down(m.norm(value(m, x))), norm=nn.RMSNorm(UNITS)),
    "bare norm": lambda: variant(lambda m, x: m.down(functional.rms_norm(value(m, x), [UNITS]))),
    "scale of one": lambda: variant(
        lambda m, x: m.scale * m.down(value(m, x)), scale=nn.Parameter(torch.ones(HIDDEN))
    ),
    "residual": lambda: variant(lambda m, x: x + m.down(value(m, x))),
    "detached gate": lambda: variant(lambda m, x: m.down(m.act(m.gate(x.detach())) * m.up(x))),
    "training only": lambda: variant(lambda m, x: m.down(value(m, x)) * (1 + m.training)),
    "other activation": lambda: variant(lambda m, x: m.down(m.gate(x).sin() * m.up(x))),
    "own autocast": lambda: variant(torch.autocast(support.DEVICE, enabled=False)(Gated.forward)),
    "reads a weight": lambda: variant(lambda m, x: 2 * value(m, x) @ m.down.weight.T),
}


def capped(m, x):
    return m.down(m.act(m.gate(x).clamp(max=0.5)) * (m.up(x) + 1))


def dropped(m, x):
    return functional.dropout(m.down(value(m, x)) / 3, 0.5, m.training)


TRACED = {
    "clamp": lambda: variant(capped),
    "output multiplier": lambda: variant(lambda m, x: 1.0001 * m.down(value(m, x))),
    "functional dropout": lambda: variant(dropped),
    "dropout, then a multiplier": lambda: variant(
        lambda m, x: -m.drop(m.down(value(m, x))), drop=nn.Dropout(0.5)
    ),
    "idle dropouts": lambda: variant(
        lambda m, x: m.drop(m.down(functional.dropout(m.drop(value(m, x)), 0.0))),
        drop=nn.Dropout(0),
    ),
    "every kind of operator": lambda: variant(
        lambda m, x: m.down(
            functional.mish(0.9 * m.gate(x)) * functional.leaky_relu(m.up(x), 0.1)
            + functional.elu(m.gate(x)) / functional.softplus(m.up(x).abs(), beta=2)
            - torch.where(m.up(x) >= 1, m.up(x) ** 2, functional.hardtanh(m.up(x), -2, 2))
        )
    ),
}


@pytest.mark.parametrize("name", TRACED)
def test_a_traced_formula_takes_the_generated_path(name):
    model, plain, report = twins(TRACED[name](), rows=4)
    assert report.generated == [""], report
    x = 3 * tokens(2, 5)
    x[0, 0] = 0  # padding, which puts every unit on a kink
    for training in (True, False):
        results = []
        for one in (model, plain):
            torch.manual_seed(5)
            results.append(step(one.train(training), x))
        assert_same(*results)
    assert support.paths_taken(report) == {"generated"}


def test_an_inner_dropout_leaves_the_generated_path_only_while_it_is_active():
    block = variant(lambda m, x: m.drop(m.down(m.drop(value(m, x)))), drop=nn.Dropout(0.5))
    model, plain, report = twins(block)
    x = tokens(9)
    step(model, x)
    assert support.paths_taken(report) == {"generic"}
    model.drop.eval(), plain.drop.eval()
    assert_same(step(model, x), step(plain, x))
    assert report.calls[""]["generated"] == 1


def remember(m, x):
    m.last = value(m, x)
    return m.down(m.last)


def drop_path(m, x):
    mask = torch.rand(len(x), 1, 1) > 0.01 if m.training else 1
    return mask * m.down(value(m, x))


NOT_TOKEN_WISE = {
    "rare coin": ("from Python", lambda m, x: m.down(value(m, x)) * (random.random() > 1e-9)),
    "mean": ("other tokens", lambda m, x: m.down(value(m, x - x.mean(1, keepdim=True)))),
    "shift": ("other tokens", lambda m, x: m.down(value(m, x + x.roll(1, -2)))),
    "position": ("position", lambda m, x: m.down(value(m, x + torch.arange(x.shape[1])[:, None]))),
    "drop path": ("other tokens", drop_path),
    "state": ("stores something", remember),
    "pair": ("one tensor", lambda m, x: (m.down(value(m, x)), None)),
    "two inputs": ("did not run", lambda m, x, mask: mask * m.down(value(m, x))),
    "gated residual": ("residual", lambda m, x, residual: m.down(value(m, x)) * (1 + residual)),
}


def test_a_clamp_at_zero_has_this_pytorchs_slope():
    model, plain, report = twins(variant(lambda m, x: m.down(m.gate(x).clamp(min=0) + m.up(x))))
    x = tokens(9)
    x[3:] = 0
    assert_same(step(model, x), step(plain, x))
    assert support.paths_taken(report) == {"generated"}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_takes_the_generic_path(name):
    model, plain, report = twins(LOOK_ALIKES[name](), rows=4)
    assert report.generic == [""], report
    x = 20 * tokens(2, 5)
    assert_same(step(model, x), step(plain, x))
    assert support.paths_taken(report) == {"generic"}


@pytest.mark.parametrize("name", NOT_TOKEN_WISE)
def test_what_cannot_be_tiled_is_left_alone(name):
    reason, forward = NOT_TOKEN_WISE[name]
    model = nn.Sequential(variant(forward))
    with pytest.warns(UserWarning, match="changed nothing"):
        report = tilemlp.patch(model)
    assert reason in report.skipped["0"]
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("silu", "silu"),
        ("gelu", "gelu"),
        ("gelu_python", "gelu"),
        ("gelu_new", "gelu_tanh"),
        ("gelu_fast", "gelu_tanh"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("quick_gelu", "quick_gelu"),
        ("relu", "relu"),
        ("relu2", "relu2"),
    ],
)
def test_activations_are_told_apart(name, formula):
    from transformers.activations import ACT2FN

    assert f" {formula}, gated" in str(tilemlp.patch(variant(Gated.forward, act=ACT2FN[name])))


class UpBeforeGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.both = nn.Linear(UNITS, HIDDEN), nn.Linear(HIDDEN, 2 * UNITS)

    def forward(self, x):
        both = self.both(x)
        return self.out(both[..., ::2] * functional.silu(both[..., 1::2]))


def names_swapped():
    return variant(lambda m, x: m.down(m.act(m.up(x)) * m.gate(x)))


@pytest.mark.parametrize("build", [UpBeforeGate, names_swapped])
def test_roles_come_from_the_forward_not_the_names(build):
    model, plain, report = twins(build(), rows=4)
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))
    assert support.paths_taken(report) == {"generated"}


def test_a_rare_functional_dropout_is_noticed():
    block = variant(lambda m, x: m.down(functional.dropout(value(m, x), 1e-9, m.training)))
    assert tilemlp.patch(block).generic == [""]


def test_changes_after_patch_are_followed():
    block = variant(lambda m, x: m.factor * m.down(value(m, x)), factor=1.0)
    model, plain, report = twins(block, rows=4)
    x = tokens(9)
    for changes in ({}, {"factor": 2.0}, {"factor": 1.0}, {"act": nn.Softmax(-1)}):
        for name, new in changes.items():
            setattr(model, name, new)
            setattr(plain, name, new)
        assert_same(step(model, x), step(plain, x))
    assert report.calls[""] == {"generated": 3, "generic": 1, "untiled": 0}


def test_a_rebound_forward_is_the_one_that_counts():
    block = Gated()
    block.forward = rebound = types.MethodType(lambda m, x: 3 * m.down(value(m, x)), block)
    model, plain, report = twins(block)
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))
    assert support.paths_taken(report) == {"generated"}
    tilemlp.unpatch(model)
    assert model.forward == rebound


def test_accelerates_hook_stays_in_front():
    from accelerate.hooks import ModelHook, add_hook_to_module

    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model, x = Gated(), tokens(9)
    add_hook_to_module(model, Doubling())
    expected = step(model, x)
    report = tilemlp.patch(model)
    assert_same(step(model, x), expected)
    tilemlp.unpatch(model)
    assert_same(step(model, x), expected)
    assert report.calls[""]["generated"] == 1


def test_no_mlp_is_said_so():
    with pytest.warns(UserWarning, match="changed nothing in this Sequential"):
        report = tilemlp.patch(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    assert (report.generated, report.generic) == ([], [])
    assert "no MLP was patched: no module holds the two or three linear" in str(report)


def test_the_headline_counts_what_really_ran():
    model = nn.ModuleList(Gated() for _ in range(4))
    report = tilemlp.patch(model)
    assert str(report).startswith("tilemlp: 4 generated, 0 generic, 0 skipped\n")
    model[2].forward = types.MethodType(Gated.forward, model[2])
    model[3].up.register_forward_hook(lambda *_: None)
    for index in (0, 0, 2, 3):
        model[index](tokens(3))
    assert str(report).splitlines() == [
        "tilemlp: 1 generated, 1 generic, 1 replaced, 1 unused, 0 skipped",
        "  generated  0: silu, gated; calls: 2 generated",
        "  unused     1: silu, gated; never ran",
        "  replaced   2: silu, gated; never ran; its forward has since been replaced",
        "  generic    3: silu, gated; calls: 1 generic (up has a hook, or a forward of its own)",
    ]


def test_patching_again_takes_back_a_patch_that_no_longer_holds():
    class Configured(Gated):
        def forward(self, x):
            y = super().forward(x)
            return y.cumsum(-2) if self.config["running"] else y

    block = Configured()
    block.config = {"running": False}
    model, plain, _ = twins(block)
    model.config["running"] = plain.config["running"] = True
    with pytest.warns(UserWarning, match="other tokens"):
        tilemlp.patch(model)
    x = tokens(12)
    assert_same(step(model, x), step(plain, x))


def test_examining_while_deepspeed_builds_the_model(monkeypatch):
    """`zero.Init` replaces these functions, to make tensors in its own type and on its device."""
    block = Gated()
    for name in ("tensor", "empty", "zeros", "ones", "full", "arange", "eye", "randn"):

        def replaced(*args, real=getattr(torch, name), **kwargs):  # noqa: B008
            made = real(*args, **{"device": "meta"} | kwargs)
            return made.bfloat16() if made.is_floating_point() else made

        monkeypatch.setattr(torch, name, replaced)
    assert tilemlp.patch(block).generated == [""]
