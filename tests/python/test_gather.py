"""What `quantize_gather` does to a model before it is sharded."""

import copy
import io
from types import SimpleNamespace

import pytest
import tilemlp
import torch
from support import HIDDEN, Gated, assert_same, step, with_lora
from test_models import build
from tilemlp._gathering import fp8
from torch import nn

pytestmark = pytest.mark.host


def formats(model):
    return {name: p.format for name, p in model.named_parameters() if hasattr(p, "format")}


def reloaded(value, weights_only):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("family", "count"), [("llama", 6), ("phi3", 4), ("gpt2", 4)])
def test_replaces_the_mlp_weights_alone(family, count, device):
    with torch.device(device):
        model = build(family)
    before = dict(model.named_parameters())
    names = tilemlp.quantize_gather(model, "mxfp8")
    assert names == [name for name in before if ".mlp." in name and name.endswith("weight")]
    assert len(names) == count
    assert [n for n, p in model.named_parameters() if p is not before[n]] == names
    assert formats(model) == dict.fromkeys(names, "mxfp8")


def test_leaves_adapters_alone_and_their_base_frozen():
    model = with_lora(Gated())
    names = tilemlp.quantize_gather(model, "fp8")
    assert names == [f"{layer}.base_layer.weight" for layer in ("gate", "up", "down")]
    assert not any(model.get_parameter(name).requires_grad for name in names)


def test_keeps_ties_and_marks():
    model = nn.Sequential(Gated(), Gated(), nn.Embedding(160, HIDDEN))
    model[0].gate.weight = model[1].up.weight = model[2].weight = model[0].up.weight
    model[2].weight.no_decay = True
    assert len(tilemlp.quantize_gather(model, "fp8")) == 4
    assert model[0].gate.weight is model[1].up.weight is model[2].weight is model[0].up.weight
    assert model[2].weight.no_decay


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs PyTorch 2.10")
def test_keeps_the_gradient_its_type_and_its_hooks():
    model, arrivals = Gated().bfloat16(), []
    model.up.weight.grad_dtype = torch.float32
    model.up.weight.grad = torch.ones(model.up.weight.shape)
    zeroing = model.up.weight.register_hook(torch.zeros_like)
    model.up.weight.register_post_accumulate_grad_hook(arrivals.append)
    tilemlp.quantize_gather(model, "fp8")
    x = torch.randn(7, HIDDEN).bfloat16()
    grads = step(model, x)
    assert (grads["up.weight"].dtype, grads["gate.weight"].dtype) == (torch.float32, torch.bfloat16)
    assert grads["up.weight"].eq(1).all()
    zeroing.remove()
    assert step(model, x)["up.weight"].any()
    assert [one is model.up.weight for one in arrivals] == [True, True]


@pytest.mark.parametrize("patched", [False, True])
def test_nothing_is_rounded_without_fully_shard(patched):
    model = Gated()
    plain, x = copy.deepcopy(model), torch.randn(7, HIDDEN)
    tilemlp.quantize_gather(model, "fp8")
    if patched:
        tilemlp.patch(model, rows=4)
    assert_same(step(model, x), step(plain, x))


def test_state_dict_is_plain():
    model, plain = Gated(), Gated()
    expected = copy.deepcopy(model.state_dict())
    tilemlp.quantize_gather(model, "fp8")
    plain.load_state_dict(reloaded(model.state_dict(), weights_only=True), assign=True)
    assert {type(param) for param in plain.parameters()} == {nn.Parameter}
    assert_same(plain.state_dict(), expected, limit=0)
    assert model.state_dict(keep_vars=True)["up.weight"] is model.up.weight


def test_the_latest_format_survives_copies_casts_and_loads():
    model, source = Gated(), Gated().double()
    tilemlp.quantize_gather(model, "fp8")
    expected = dict.fromkeys(tilemlp.quantize_gather(model, "mxfp8"), "mxfp8")
    model = reloaded(copy.deepcopy(model), weights_only=False).double()
    assert formats(model) == expected
    model.to("meta").load_state_dict(source.state_dict(), assign=True)
    assert formats(model) == expected
    assert_same(model.state_dict(), source.state_dict(), limit=0)


def test_assigning_data_changes_the_values():
    model = Gated()
    tilemlp.quantize_gather(model, "fp8")
    model.up.weight.data = values = torch.randn(160, HIDDEN).bfloat16()
    assert model.up.weight.dtype == torch.bfloat16
    assert model.state_dict()["up.weight"].equal(values)


@pytest.mark.parametrize("format", ["FP8", "bf16", None, ["fp8"], torch.float8_e4m3fn])
def test_refuses_other_formats(format):
    with pytest.raises(ValueError, match="format must be 'fp8' or 'mxfp8', not"):
        tilemlp.quantize_gather(Gated(), format)


def test_refuses_what_is_not_a_model():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got str"):
        tilemlp.quantize_gather("fp8", Gated())


def test_refuses_other_weights_and_changes_nothing():
    model = Gated()
    model.down.weight = nn.Parameter(model.down.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(TypeError, match=r"down has a torch\.int8 weight"):
        tilemlp.quantize_gather(model, "fp8")
    nn.utils.parametrizations.weight_norm(model.up)
    with pytest.raises(TypeError, match="up has no Parameter called weight"):
        tilemlp.quantize_gather(model, "fp8")
    assert not formats(model)


def test_warns_when_there_is_no_mlp():
    with pytest.warns(UserWarning, match="found no MLP in this Linear"):
        assert tilemlp.quantize_gather(nn.Linear(4, 4), "fp8") == []


@pytest.mark.parametrize("format", fp8.FORMATS)
def test_a_weight_of_zeros_survives_flushed_denormals(monkeypatch, format):
    monkeypatch.setattr(fp8.dist, "all_reduce", lambda *_: None)
    monkeypatch.setattr(fp8.dist, "all_gather_into_tensor", lambda to, own, _: to.copy_(own))
    recipe, zeros = fp8.FORMATS[format], torch.zeros(2, 64)
    torch.set_flush_denormal(True)
    try:
        widened = recipe.widen(*recipe.quantize(zeros, SimpleNamespace(size=lambda: 1)))
    finally:
        torch.set_flush_denormal(False)
    assert widened.equal(zeros)
