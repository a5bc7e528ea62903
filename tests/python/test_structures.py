"""MLPs that are built otherwise than Llama's, and what `patch` says where it finds none."""

import types
import warnings

import pytest
import tilemlp
import torch
import transformers
from support import HIDDEN, UNITS, Gated, assert_same, gradients, paths_taken, step, tokens, twins
from test_models import SIZES, build, train_step
from tilemlp._patching import recognise
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.host


def feed_forward(**options):
    attention = pytest.importorskip("diffusers.models.attention")
    return attention.FeedForward(HIDDEN, inner_dim=UNITS, **options)


def assert_follows(model, path, name="", **options):
    model, plain, report = twins(model, rows=4, **options)
    assert (getattr(report, path), report.skipped) == ([name], {}), report
    x, results = tokens(2, 5), []
    for one in (model, plain):
        torch.manual_seed(5)
        results.append(step(one, x))
    assert_same(*results)
    assert paths_taken(report) == {path}


@pytest.mark.parametrize(
    "form", ["gelu", "gelu-approximate", "geglu", "geglu-approximate", "swiglu", "linear-silu"]
)
def test_diffusers_feed_forward(form):
    assert_follows(feed_forward(activation_fn=form, final_dropout=True), "generated")


def test_a_feed_forward_that_changes_the_width_is_still_tiled():
    assert_follows(feed_forward(dim_out=24), "generic")


def test_a_feed_forward_with_adapters():
    from support import with_lora

    model, plain, report = twins(with_lora(feed_forward(), ["proj", "net.2"]), rows=4)
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))
    assert "untiled" not in paths_taken(report)


def test_wan():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": HIDDEN // 2, "ffn_dim": UNITS}
    model = diffusers.WanTransformer3DModel(**sizes, num_layers=2, text_dim=8, rope_max_seq_len=8)
    model, plain, report = twins(model, rows=16)
    assert (report.generated, report.skipped) == (["blocks.0.ffn", "blocks.1.ffn"], {}), report
    model.enable_gradient_checkpointing()
    inputs, results = (torch.randn(1, 16, 2, 6, 6), torch.tensor([7]), torch.randn(1, 3, 8)), []
    for one in (model, plain):
        loss = one(*inputs).sample.square().mean()
        loss.backward()
        # A key's bias barely moves the softmax, so its gradient is mostly rounding.
        grads = {name: grad for name, grad in gradients(one).items() if "to_k.bias" not in name}
        results.append({"loss": loss.detach(), **grads})
    assert_same(*results)
    assert paths_taken(report) == {"generated"}


def test_a_wrapper_is_not_taken_for_the_mlp_inside_it():
    class NormedFFN(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.inner = nn.LayerNorm(HIDDEN), Gated()

        def forward(self, x):
            return x + self.inner(self.norm(x))

    assert_follows(NormedFFN(), "generated", "inner")


class StackedLinear(nn.Linear):
    """Gate and up as torchtitan stores them."""

    def __init__(self):
        super().__init__(HIDDEN, UNITS, bias=False)
        self.weight = nn.Parameter(torch.randn(2, UNITS, HIDDEN) / 8)

    def forward(self, x):
        assert self.weight.is_leaf  # it may add into the weight's gradient itself
        vars(self).setdefault("meshes", [])  # and its first call sets things up
        return functional.linear(x, self.weight.flatten(0, 1)).unflatten(-1, (2, -1))


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.w13, self.w2 = StackedLinear(), nn.Linear(UNITS, HIDDEN, bias=False)

    def forward(self, x):
        gate, up = self.w13(x).unbind(-2)
        return self.w2(functional.silu(gate) * up)


def test_gate_and_up_stacked_on_an_axis_of_their_own():
    assert_follows(Stacked(), "generated")


def with_up(forward, **settings):
    block = Gated()
    block.up = type("Special", (nn.Linear,), {"forward": forward})(HIDDEN, UNITS, bias=False)
    vars(block.up).update(settings)
    return block


def product(layer, x):
    return torch.einsum("...i,oi->...o", x, layer.weight)


NOT_A_PRODUCT = {
    "scaled": lambda m, x: product(m, x) * 1.0001,
    "distant cap": lambda m, x: product(m, x).clamp(max=1e4),
    "rounded weight": lambda m, x: x @ (m.weight + (m.weight.bfloat16() - m.weight).detach()).T,
    "fp32 result": lambda m, x: product(m, x).float(),
    "frozen": lambda m, x: product(m, x) + x @ m.weight.detach().T,
    "training only": lambda m, x: product(m, x + x if m.training else x),
}


@pytest.mark.parametrize("name", NOT_A_PRODUCT)
def test_a_subclass_of_linear_that_computes_something_else_is_called(name):
    assert_follows(with_up(NOT_A_PRODUCT[name]), "generic")


def test_a_subclass_of_linear_with_a_call_of_its_own_is_called():
    class Doubling(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    block = Gated()
    block.up = Doubling(HIDDEN, UNITS, bias=False)
    assert_follows(block, "generic")


class Optional(nn.Linear):
    def __init__(self):
        super().__init__(HIDDEN, UNITS, bias=False)
        self.rectifies, self._factor, self.activation = False, 1, None
        self.config, self.inputs = types.SimpleNamespace(factor=1), None

    def forward(self, x):
        if self.inputs is not None:
            self.inputs.append(x.shape[-1])
        y = product(self, x.relu() if self.rectifies else x)
        factor = self._factor * self.config.factor
        y = y if factor == 1 else y * factor
        return y if self.activation is None else self.activation(y)


SETTINGS = {
    "flag": lambda m: setattr(m, "rectifies", True),
    "private": lambda m: setattr(m, "_factor", 2),
    "function": lambda m: setattr(m, "activation", torch.tanh),
    "config": lambda m: setattr(m.config, "factor", 2),
    "record": lambda m: setattr(m, "inputs", []),
}


@pytest.mark.filterwarnings("ignore:tilemlp")
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_subclass_of_linear_is_followed_when_its_settings_change(setting):
    block = Gated()
    block.gate, block.up = Optional(), Optional()
    model, plain, report = twins(block)
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))
    for one in (model, plain):
        SETTINGS[setting](one.up)
    assert_same(step(model, x), step(plain, x))
    assert model.up.inputs == plain.up.inputs
    assert (report.calls[""]["generated"], sum(report.calls[""].values())) == (1, 2)


def test_a_subclass_of_linear_compiles_as_one_graph():
    model, plain, report = twins(with_up(product))
    x = tokens(9)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(step(model, x, compiled), step(plain, x))
    assert paths_taken(report) == {"generated"}


@pytest.mark.parametrize("factor", [1, 2])
def test_a_second_argument_must_be_a_residual_that_is_only_added(factor):
    class Residual(Gated):
        def forward(self, x, residual):
            return super().forward(x) + self.factor * residual

    block = Residual()
    block.factor = 1
    model, plain, report = twins(block)
    model.factor = plain.factor = factor
    x = tokens(9)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if factor == 2 else "error")
        actual = step(model, x, lambda x: model(x, residual=x.sin()))
    assert_same(actual, step(plain, x, lambda x: plain(x, x.sin())))
    assert paths_taken(report) == {"generated" if factor == 1 else "untiled"}


def test_a_residual_on_the_generic_path():
    model = build("bloom")
    model, plain, report = twins(model, rows=16)
    model.transformer.h[0].mlp.dense_h_to_4h.register_forward_hook(lambda *_: None)
    model.transformer.h[1].mlp.dense_4h_to_h.register_forward_hook(lambda *_: None)
    assert_same(train_step(model), train_step(plain))
    assert paths_taken(report) == {"generic"}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_scripted_modules():
    block = Gated()
    with pytest.warns(UserWarning, match="compiled by TorchScript"):
        tilemlp.patch(nn.Sequential(torch.jit.script(block)))
    block.act = torch.jit.script(nn.SiLU())
    model, plain, report = twins(block)
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))
    assert paths_taken(report) == {"generic"} and model.act.training


def test_pytorchs_own_encoder_is_told_why():
    with pytest.warns(UserWarning, match="TransformerEncoderLayer calls linear1 and linear2"):
        tilemlp.patch(nn.TransformerEncoderLayer(HIDDEN, 4, UNITS))


def test_bert_is_told_why():
    model = transformers.BertModel(transformers.BertConfig(**SIZES, intermediate_size=UNITS))
    why = "not a module of its own: BertLayer calls intermediate.dense and output.dense"
    with pytest.warns(UserWarning, match=why):
        report = tilemlp.patch(model)
    assert list(report.skipped) == [f"encoder.layer.{i}.intermediate" for i in range(2)]


def test_a_decoder_layer_that_contains_an_mlp_is_not_listed():
    """Gemma-3n's holds two linear layers of its own, whose sizes fit an MLP's."""
    options = {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0, 0.0]}
    config = transformers.Gemma3nTextConfig(num_hidden_layers=5, **options)
    with torch.device("meta"):
        report = tilemlp.patch(transformers.Gemma3nTextModel(config))
    assert report.generated == [f"layers.{i}.mlp" for i in range(1, 5)]
    assert "layers.0.mlp" in report.generic  # it reads a buffer that the others only hold
    assert report.skipped == {}


@pytest.fixture
def examinations(monkeypatch):
    made, real = [], recognise.StandIn

    def spy(module, forward):
        made.append(module)
        return real(module, forward)

    monkeypatch.setattr(recognise, "StandIn", spy)
    return made


def test_like_modules_are_examined_once(examinations):
    with torch.device("meta"):
        model = build("llama", num_hidden_layers=80)
    for index, layer in enumerate(model.model.layers):
        layer.mlp.layer_idx, layer.mlp.bookkeeping = index, object()
    assert len(tilemlp.patch(model).generated) == 80
    assert len(examinations) == 1


class Tuned(Gated):
    factor = 1

    def __init__(self, **settings):
        super().__init__()
        self.config, self.after = transformers.PretrainedConfig(factor=1), lambda y: y
        for name, value in settings.items():
            setattr(self, name, value)

    def forward(self, x):
        y = self.after(super().forward(x))
        return y * self.factor * self.config.factor * getattr(self, "optional", 1)


def test_modules_that_differ_in_anything_that_is_read_are_examined_apart(examinations):
    def times(factor):
        return lambda y: y * factor

    def unlike():
        return [
            Tuned(),
            Tuned(factor=2),
            Tuned(optional=3),
            Tuned(config=transformers.PretrainedConfig(factor=4)),
            Tuned(after=times(5)),
            Tuned(after=times(6)),
            Tuned(act=nn.Softmax(-1)),
            Tuned(act=nn.Softmax(-2)),
        ]

    model, plain, report = twins(nn.ModuleList(unlike() + unlike()), rows=4)
    assert (len(examinations), list(report.skipped)) == (8, ["7", "15"])
    x = tokens(9)
    for ours, theirs in zip(model, plain, strict=True):
        assert_same(step(ours, x), step(theirs, x))
