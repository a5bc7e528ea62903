"""`compute="fp8"` against float64, and its refusals. sharded.py and gathered.py have its ranks."""

import copy
from functools import partial

import pytest
import tilemlp
import torch
from support import (
    DEVICE,
    HIDDEN,
    UNITS,
    Gated,
    assert_in_fp8,
    assert_same,
    gradients,
    has_fp8,
    paths_taken,
    step,
    tokens,
    twins,
    with_tiled_lora,
)
from test_checkpoint import REGIONS, region_around
from test_models import build, train_step
from tilemlp import _capi
from tilemlp._paths import generated
from torch import nn

pytestmark = pytest.mark.skipif(not has_fp8(), reason="FP8 needs a Hopper card")

BF16 = torch.bfloat16


def fp8_twins(model, **options):
    """The model patched, an unpatched copy in float64, and the report."""
    model, plain, report = twins(model, compute="fp8", **options)
    return model, plain.double(), report


def under_autocast(forward, dtype=BF16):
    return torch.autocast(DEVICE, dtype)(forward)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(
    "options", [{}, {"rows": 7}, {"count": 3}, {"budget": "256KiB"}, {"keep": "all", "rows": 32}]
)
def test_is_near_float64(options, dtype):
    model, exact, report = fp8_twins(Gated().to(dtype), **options)
    x = tokens(3, 67, dtype=dtype)
    results = step(model, x)
    assert_in_fp8(results, step(exact, x.double()))
    assert {tensor.dtype for tensor in results.values()} == {dtype}
    assert paths_taken(report) == {"generated"}
    assert "silu, gated, FP8" in str(report)


def test_every_entry_point_computes_the_same():
    module = tilemlp.MLP(HIDDEN, UNITS, device=DEVICE, dtype=BF16, compute="fp8")
    weights = {name: getattr(module, f"{name}_proj").weight for name in ("gate", "up", "down")}
    function = partial(tilemlp.mlp, **weights, compute="fp8")
    x = tokens(50, dtype=BF16)
    expected = step(module, x)
    compiled = [
        torch.compile(one, fullgraph=True, backend="aot_eager") for one in (module, function)
    ]
    for forward in (function, *compiled):
        assert_same(step(module, x, forward), expected, limit=0)
    assert_same(step(copy.deepcopy(module), x), expected, limit=0)
    tilemlp.unpatch(module)
    assert_in_fp8(expected, step(module.double(), x.double()))


def test_patching_again_leaves_fp8():
    model, plain, _ = twins(Gated(), compute="fp8")
    tilemlp.patch(model, compute="dtype")
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))


@pytest.mark.parametrize("count", [1, 32])
def test_decoding_is_in_fp8_too(count):
    model, exact, _ = fp8_twins(Gated().to(BF16))
    x = tokens(count, dtype=BF16)
    with torch.no_grad():
        assert_in_fp8({"y": model(x)}, {"y": exact(x.double())})


def test_no_tokens_give_zero_gradients():
    model, _, _ = fp8_twins(Gated().to(BF16))
    results = step(model, tokens(0, dtype=BF16))
    assert results["y"].shape == (0, HIDDEN)
    assert len(results) == 5 and not any(tensor.any() for tensor in results.values())


def test_unaligned_and_strided_tensors_are_copied():
    model, _, _ = fp8_twins(Gated().to(BF16))
    x = tokens(40, dtype=BF16)
    expected = step(model, x)
    for param in model.parameters():  # as in FSDP1's flat parameter
        param.data = nn.functional.pad(param.data.flatten(), (1, 0))[1:].view_as(param)
        assert param.data_ptr() % 16
    assert_same(step(model, x.T.contiguous().T), expected, limit=0)


@pytest.mark.parametrize(
    ("trained", "wants_dx"),
    [("", True), ("gate", True), ("up", False), ("down", False), ("up down", True)],
)
@pytest.mark.parametrize("keep", ["none", "all"])
def test_frozen_weights(trained, wants_dx, keep):
    model = Gated().to(BF16).requires_grad_(False)
    for name in trained.split():
        model.get_submodule(name).requires_grad_()
    model, exact, _ = fp8_twins(model, rows=48, keep=keep)
    x = tokens(100, dtype=BF16)
    assert_in_fp8(step(model, x, wants_dx=wants_dx), step(exact, x.double(), wants_dx=wants_dx))


@pytest.mark.parametrize("keep", ["none", "all"])
@pytest.mark.parametrize(
    ("kind", "forwards", "uses_kept"),
    [("early stop", 1, False), ("reentrant", 2, True), ("offloaded", 1, False)],
)
def test_checkpointing_changes_no_bit(c_calls, kind, forwards, uses_kept, keep):
    model, _, _ = fp8_twins(Gated(), rows=32, keep=keep if uses_kept else "none")
    region, x = under_autocast(region_around(model, False)), tokens(70)
    expected = step(model, x, region)
    tilemlp.patch(model, rows=32, keep=keep, compute="fp8")
    c_calls.clear()
    assert_same(step(model, x, partial(REGIONS[kind], region)), expected, limit=0)
    assert [name for name, _ in c_calls] == ["forward"] * forwards + ["backward"]
    assert c_calls[-1][1] == 70 * (uses_kept and keep == "all")


def test_master_weights_and_optimizer_state_stay_fp32():
    model, exact, _ = fp8_twins(Gated(), rows=32)
    x = tokens(100)
    results = step(model, x, under_autocast(model))
    assert_in_fp8(results, step(exact, x.double()))
    assert results.pop("y").dtype == BF16
    for name, grad in results.items():
        assert grad.dtype == torch.float32 and not grad.equal(grad.to(BF16).float()), name

    optimizer = torch.optim.AdamW(model.parameters())
    under_autocast(model)(x).float().square().sum().backward()
    optimizer.step()
    state = [tensor for one in optimizer.state.values() for tensor in one.values()]
    assert {tensor.dtype for tensor in (*state, *model.state_dict().values())} == {torch.float32}
    plain = Gated().to(DEVICE)
    plain.load_state_dict(model.state_dict())
    assert_same(plain.state_dict(), dict(model.named_parameters()), limit=0)


def scaled_step(model, x, scaler):
    """The gradients, unscaled, and whether the optimizer stepped."""
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler.scale(under_autocast(model, torch.float16)(x).float().mean(0).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    stepped = any(not param.equal(before[name]) for name, param in model.named_parameters())
    return gradients(model), stepped


@pytest.mark.parametrize("keep", ["none", "all"])
@pytest.mark.parametrize("scale", [1.0, 2.0**21])
def test_a_loss_scale_that_fits_changes_nothing(scale, keep):
    model, exact, _ = fp8_twins(Gated(), rows=32, keep=keep)
    x, scaler = tokens(64), torch.amp.GradScaler(DEVICE, scale)
    grads, stepped = scaled_step(model, x, scaler)
    exact(x.double()).mean(0).sum().backward()
    assert_in_fp8(grads, gradients(exact))
    assert stepped and scaler.get_scale() == scale


@pytest.mark.parametrize("keep", ["none", "all"])
@pytest.mark.parametrize(("scale", "element"), [(2.0**23, 1), (1.0, 1e5), (1.0, torch.nan)])
def test_an_overflow_reaches_the_scaler(scale, element, keep):
    model, _, _ = fp8_twins(Gated(), rows=32, keep=keep)
    x, scaler = tokens(64), torch.amp.GradScaler(DEVICE, scale)
    x[40, 3] = element
    grads, stepped = scaled_step(model, x, scaler)
    assert not stepped and scaler.get_scale() == scale / 2
    assert not any(grad.isfinite().all() for grad in grads.values())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_whole_model(family):
    model, plain, report = twins(build(family).eval(), compute="fp8", rows=16)
    actual, exact = under_autocast(train_step)(model), train_step(plain)
    assert actual["loss"].item() == pytest.approx(exact["loss"].item(), rel=0.01)
    weights = [name for name in exact if ".mlp." in name and name.endswith("weight")]
    assert_in_fp8(*({name: one[name] for name in weights} for one in (actual, exact)))
    assert paths_taken(report) == {"generated"}


def test_a_budget_must_hold_the_weights_copies():
    model, _, _ = twins(Gated().to(BF16), compute="fp8", budget=2 * HIDDEN * UNITS)
    with pytest.raises(_capi.Error, match=r"too small.* needs"):
        model(tokens(9, dtype=BF16))


def hooked():
    model = Gated()
    model.up.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tilemlp.MLP(72, UNITS), "multiples of 16, but one is 72"),
        (lambda: tilemlp.MLP(HIDDEN, 168), "multiples of 16, but one is 168"),
        (lambda: with_tiled_lora(Gated()), "gate has an adapter with a bias"),
        (lambda: Gated().double(), "no kernels for torch.float64"),
        (hooked, "up has a hook"),
    ],
)
def test_patch_refuses_what_it_can_foresee_and_patches_nothing(make, words):
    model = nn.Sequential(Gated(), make())
    tilemlp.unpatch(model)
    with pytest.raises(ValueError, match=f"1 cannot compute in FP8.*{words}"):
        tilemlp.patch(model, compute="fp8")
    assert not any("forward" in vars(mlp) for mlp in model)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model, x: model.float()(x.float()), "x is fp32: cast the model, or use autocast"),
        (lambda model, x: model.float()(x), "without autocast"),
        (lambda model, x: with_tiled_lora(model)(x), "gate has an adapter with a bias"),
        (lambda model, x: torch.func.vmap(model)(x), "torch.func"),
        (lambda model, x: torch.export.export(model, (x,)), "exported"),
        (lambda model, x: torch.compile(model.float(), backend="eager")(x.float()), "x is fp32"),
    ],
)
def test_a_call_never_falls_back(call, words):
    model, _, report = twins(Gated().to(BF16), compute="fp8")
    with pytest.raises(RuntimeError, match=f"Gated cannot compute in FP8: .*{words}"):
        call(model, tokens(4, dtype=BF16))
    assert not paths_taken(report)


@pytest.mark.parametrize(
    ("units", "dtype", "words"), [(24, BF16, "one is 24"), (32, torch.float32, "x is fp32")]
)
def test_the_function_refuses_too(units, dtype, words):
    up = tokens(units, dtype=dtype)
    with pytest.raises(TypeError, match=words):
        tilemlp.mlp(tokens(4, dtype=dtype), up=up, down=up.T, compute="fp8")


@pytest.mark.host
@pytest.mark.parametrize("card", [(8, 0), (8, 9), (10, 0)])
def test_other_cards_are_refused(monkeypatch, card):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    uncached = generated._find_device_obstacle.__wrapped__  # a real device keeps its capability
    monkeypatch.setattr(generated, "_find_device_obstacle", uncached)
    monkeypatch.setattr(generated, "is_plain", lambda _: True)  # only a fake can be on that card
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(16, 16, dtype=BF16, device="cuda")
        with pytest.raises(TypeError, match=f"Hopper card .* is sm_{card[0]}{card[1]}"):
            tilemlp.mlp(x, up=x, down=x, compute="fp8")


def test_an_activation_that_overflows_is_not_hidden():
    up = torch.eye(16, dtype=BF16, device=DEVICE)
    x = torch.ones(2, 16, dtype=BF16, device=DEVICE)
    x[1, 3] = 100
    steep = "function(x) return exp(x) end"
    y = tilemlp.mlp(x, up=up, down=up.clone(), activation=steep, compute="fp8")
    assert y[0].isfinite().all() and not y[1].isfinite().all()


def test_what_is_skipped_gets_a_warning():
    model = nn.ModuleDict({"dense": Gated(), "experts": nn.ModuleList([Gated()])})
    with pytest.warns(UserWarning, match="(?s)skipped does not compute in FP8.*routed experts"):
        assert tilemlp.patch(model, compute="fp8").generated == ["dense"]
