"""What `patch` recognised may change afterwards, or have been recognised by an earlier release."""

import functools
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import support
import tilemlp
import torch
from support import HIDDEN, Gated, assert_same, step, tokens, twins
from torch import nn
from torch.nn import functional

ROOT = Path(__file__).resolve().parents[2]
FACTOR = 1.0


def shaped(x):
    return x


class Swish(nn.Module):
    def forward(self, x):
        return functional.silu(x)


class Configurable(Gated):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.act = Swish()
        self.config = types.SimpleNamespace(factor=1.0)
        self.factors, self._factor = {"out": [1.0]}, 1.0
        self.steps = [types.SimpleNamespace(factor=1.0)]
        self.scaled = functools.partial(torch.mul, other=1.0)

    def units(self, x):
        return self.act(self.gate(x)) * self.up(x)

    def forward(self, x):
        factor = FACTOR * self.factor * self._factor * self.config.factor * self.factors["out"][0]
        factor *= self.steps[0].factor * getattr(self, "late", 1.0)
        return self.scaled(shaped(self.down(self.units(x)))) * factor


class Derived(Configurable):
    def forward(self, x):
        return super().forward(x)


class Other(Configurable):
    def forward(self, x):
        return 2 * super().forward(x)


def doubled(function):
    return lambda *args: 2 * function(*args)


HERE = sys.modules[__name__]
EVERYWHERE = {
    "forward": (Configurable, "forward", doubled(Configurable.forward)),
    "method": (Configurable, "units", doubled(Configurable.units)),
    "class attribute": (Configurable, "factor", 2.0),
    "the activation's forward": (Swish, "forward", doubled(Swish.forward)),
    "Linear's forward": (nn.Linear, "forward", doubled(nn.Linear.forward)),
    "library function": (functional, "silu", doubled(functional.silu)),
    "global": (HERE, "FACTOR", 2.0),
    "global function": (HERE, "shaped", doubled(shaped)),
    "code": (shaped, "__code__", (lambda x: 2 * x).__code__),
}
ON_EACH = {
    "class": lambda m: setattr(m, "__class__", Other),
    "config": lambda m: setattr(m.config, "factor", 2.0),
    "nested list": lambda m: m.factors["out"].insert(0, 2.0),
    "object in a list": lambda m: setattr(m.steps[0], "factor", 2.0),
    "partial": lambda m: m.scaled.keywords.update(other=2.0),
    "private attribute": lambda m: setattr(m, "_factor", 2.0),
    "new attribute": lambda m: setattr(m, "late", 2.0),
    "own method": lambda m: setattr(m, "units", types.MethodType(doubled(type(m).units), m)),
}

# These would each need a bundle of their own, and in float64 they need none.
COSTLY = ("method", "own method", "the activation's forward", "library function")


@pytest.mark.parametrize("change", [*EVERYWHERE, *ON_EACH])
def test_a_change_after_patch_is_followed(monkeypatch, change):
    model, plain, report = twins(Configurable())
    x = tokens(9)
    before = step(model, x)
    assert support.paths_taken(report) == {"generated"}
    if change in EVERYWHERE:
        monkeypatch.setattr(*EVERYWHERE[change])
    else:
        for one in (model, plain):
            ON_EACH[change](one)
    after = step(model.double(), x.double()) if change in COSTLY else step(model, x)
    assert_same(after, step(plain.to(after["y"].dtype), x.to(after["y"].dtype)))
    assert support.error(after["y"], before["y"]) > 0.5
    if change in COSTLY:
        assert getattr(model.forward.__self__.finding.formula, "activation", None) != "silu"


class Doubling(nn.Linear):
    @property
    def weight(self):
        return 2 * self._parameters["weight"]


def hide_weight(layer):
    """As FSDP1 and `weight_norm` do, though they also take the parameter away."""
    vars(layer)["weight"] = 2 * layer.weight.detach()


TO_A_LAYER = {
    "new weight": lambda m: setattr(m.up, "weight", nn.Parameter(2 * m.up.weight.detach())),
    "new data": lambda m: setattr(m.up.weight, "data", 2 * m.up.weight.data),
    "transposed data": lambda m: setattr(m.up.weight, "data", m.up.weight.data.T.contiguous().T),
    "attribute before the weight": lambda m: hide_weight(m.up),
    "property before the weight": lambda m: setattr(m.up, "__class__", Doubling),
    "frozen weight": lambda m: m.up.requires_grad_(False),
    "tied weights": lambda m: setattr(m.up, "weight", m.gate.weight),
    "hook": lambda m: m.up.register_forward_hook(lambda _, x, y: 2 * y),
}


@pytest.mark.parametrize("change", TO_A_LAYER)
def test_a_change_to_a_layer_after_a_step_is_followed(change):
    model, plain, _ = twins(Gated(), keep="all")
    x = tokens(9)
    step(model, x)
    for one in (model, plain):
        TO_A_LAYER[change](one)
    assert_same(step(model, x), step(plain, x))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", ["forward", "class attribute"])
def test_a_change_behind_super_is_followed(monkeypatch, change, compiled):
    model, plain, _ = twins(Derived())
    forward, x = torch.compile(model, backend="eager") if compiled else model, tokens(9)
    step(model, x, forward)
    monkeypatch.setattr(*EVERYWHERE[change])
    assert_same(step(model, x, forward), step(plain, x))


def test_a_forward_that_counts_its_calls_is_not_examined_for_each():
    sizes = []

    class Counting(Gated):
        def forward(self, x):
            sizes.append(x.shape[-2])
            return super().forward(x)

    model, _, _ = twins(nn.Sequential(Counting(), Counting()).double(), rows=5)
    sizes.clear()
    with torch.no_grad():
        model(tokens(9, dtype=torch.float64))
    assert sizes == [5, 4] * 2


def test_a_forward_that_sets_a_tensor_aside_is_left_alone():
    aside = []

    class Collecting(Gated):
        def forward(self, x):
            aside.append({"units": self.act(self.gate(x)) * self.up(x)})
            return self.down(aside[-1]["units"])

    with pytest.warns(UserWarning, match="sets a tensor aside"):
        model, _, _ = twins(Collecting())
    model(tokens(9))
    assert [one["units"].shape for one in aside] == [(9, support.UNITS)]


SAVE = """
import sys, torch, tilemlp
model = torch.nn.Sequential(tilemlp.MLP(64, 160, rows=4), tilemlp.MLP(64, 160))
report = tilemlp.patch(model[0], count=2)
tilemlp.quantize_gather(model[1], "fp8")
torch.save((model, report, tilemlp.mlp, tilemlp.tiled, tilemlp.patch), sys.argv[1])
"""


@pytest.mark.host
def test_a_model_that_the_first_release_pickled(tmp_path):
    command = ["git", "-C", ROOT, "archive", "f97fa62", "python", "gen"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout does not have the first release's commit")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tmp_path, check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "python")}
    subprocess.run([sys.executable, "-c", SAVE, tmp_path / "saved"], env=environment, check=True)

    model, report, *functions = torch.load(tmp_path / "saved", weights_only=False)
    assert functions == [tilemlp.mlp, tilemlp.tiled, tilemlp.patch]
    x = torch.randn(9, HIDDEN)
    patched = step(model, x)
    assert report.calls[""]["generated"] == 1
    assert "1 generated" in str(report)
    assert type(model.state_dict()["1.up_proj.weight"]) is torch.Tensor
    tilemlp.unpatch(model)
    assert "forward" not in vars(model[0])
    assert_same(patched, step(model, x))
