"""PEFT's LoRA on the generated path, against PEFT itself."""

import copy
import itertools
import pickle
import types
from functools import partial

import peft
import pytest
import support
import tilemlp
import torch
from adapted import MODEST, assert_as_exact_as_peft, in_float64, with_fp32_adapters
from support import (
    DEVICE,
    HIDDEN,
    UNITS,
    Gated,
    assert_same,
    error,
    paths_taken,
    step,
    tokens,
    twins,
    with_lora,
)
from tilemlp._paths.constants import Constants
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

BF16 = torch.bfloat16
PROJECTIONS = ("gate", "up", "down")


def assert_follows_peft(block, path="generated", **options):
    model, plain, report = twins(block, **{"rows": 16} | options)
    x = tokens(2, 21)
    assert_same(step(model, x), step(plain, x))
    assert paths_taken(report) == {path}
    return report


def in_bf16(model):
    return torch.autocast(DEVICE, BF16)(model.__call__)


def uneven():
    """No adapter on up, and a rank and a scale of its own on each of the others."""
    options = {"rank_pattern": {"down": 17}, "alpha_pattern": {"gate": 3}, "use_rslora": True}
    return with_lora(Gated(), ["gate", "down"], **options)


@pytest.mark.parametrize("keep", ["none", "all", "10KB"])
def test_every_gradient_is_pefts(keep):
    report = assert_follows_peft(with_lora(Gated()), keep=keep)
    assert report.generated == [""]
    assert "LoRA of rank 4" in str(report)


def test_a_rank_and_a_scale_for_each_projection():
    assert "LoRA of rank 4 and 17" in str(assert_follows_peft(uneven()))


@pytest.mark.parametrize("trained", ["lora_A", "lora_B", "down.lora_B", "gate.lora_A", "weight"])
@pytest.mark.parametrize("wants_dx", [False, True])
def test_any_part_may_be_frozen(trained, wants_dx):
    block = with_lora(Gated())
    for name, param in block.named_parameters():
        param.requires_grad_(trained in name)
    model, plain, report = twins(block, rows=8)
    x = tokens(21)
    assert_same(step(model, x, wants_dx=wants_dx), step(plain, x, wants_dx=wants_dx))
    assert paths_taken(report) == {"generated"}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["phi3", "gpt2"])  # packed; transposed, with biases
def test_other_layouts_in_a_model(family):
    from test_models import build, lora, train_step

    model, plain, report = twins(lora(build(family)), rows=16)
    assert_same(train_step(model), train_step(plain))
    assert paths_taken(report) == {"generated"}


@pytest.mark.parametrize("keep", ["none", "all"])
@pytest.mark.parametrize("base", ["bf16", "bf16 under autocast", "fp32 under autocast"])
def test_bf16_is_as_exact_as_peft(base, keep):
    dtype = BF16 if base.startswith("bf16") else torch.float32
    block = with_fp32_adapters(Gated().to(dtype), **({} if "autocast" in base else MODEST))
    model, plain, report = twins(block, count=4, keep=keep)
    x = tokens(1000, dtype=dtype)
    exact = step(in_float64(plain), x.double())
    results = [step(one, x, in_bf16(one) if "autocast" in base else one) for one in (model, plain)]
    assert_as_exact_as_peft(*results, exact)
    assert paths_taken(report) == {"generated"}
    again = step(model, x, in_bf16(model))
    assert all(tensor.equal(again[name]) for name, tensor in results[0].items())


def test_a_small_update_is_not_rounded_away():
    """One step from B = 0 moves y by far less than bf16 resolves, but rounding is unbiased."""
    block = with_fp32_adapters(Gated().to(BF16))
    for name in PROJECTIONS:
        nn.init.zeros_(block.get_submodule(name).lora_B.default.weight)
    model, plain, _ = twins(block)
    wide, x = in_float64(plain), tokens(8192, dtype=BF16)
    before = [step(model, x), step(plain, x), step(wide, x.double())]
    of_b = [name for name in before[0] if "lora_B" in name]
    assert_as_exact_as_peft(*({name: one[name] for name in of_b} for one in before))
    for one, name in itertools.product((model, plain, wide), of_b):
        one.get_parameter(name).data -= 1e-5 * before[2][name].sign()  # as Adam's first step
    after = [model(x), plain(x), wide(x.double())]
    ours, _, exact = (y.double() - old["y"] for y, old in zip(after, before, strict=True))
    assert ((ours * exact).sum() / exact.square().sum()).item() == pytest.approx(1, abs=0.15)


def test_a_small_gradient_does_not_underflow_in_fp16():
    """Without autocast nothing scales the loss, and dy times a young B is below fp16's range."""
    block = with_fp32_adapters(Gated().half())
    for name in PROJECTIONS:
        nn.init.normal_(block.get_submodule(name).lora_B.default.weight, std=1e-5)
    model, plain, report = twins(block)
    x = tokens(64, dtype=torch.float16)
    assert_same(*(step(one, x, lambda x, f=one: f(x) / 1000) for one in (model, plain)), 2e-3)
    assert "fp32 adapters on fp16" in str(report)


def test_only_the_active_adapter_runs():
    block = peft.get_peft_model(Gated(), config_of_rank(4))
    block.add_adapter("idle", config_of_rank(4, lora_alpha=3))
    model, plain, report = twins(block, rows=8)
    x, seen = tokens(20), []

    def compare():
        actual = step(model, x)
        assert_same(actual, step(plain, x))
        seen.append(actual["y"])

    compare()
    with model.disable_adapter(), plain.disable_adapter():
        compare()
    for change in ("merge_adapter", "unmerge_adapter", "merge_adapter"):
        for one in (model, plain):
            getattr(one, change)()
        compare()
    with model.disable_adapter(), plain.disable_adapter():  # which unmerges
        compare()
    for one in (model, plain):
        one.set_adapter("idle")
    compare()
    assert [error(y, seen[0]) < 1e-5 for y in seen] == [True, False, True, True, True, False, False]
    assert error(seen[5], seen[1]) < 1e-5 < error(seen[6], seen[1])
    assert paths_taken(report) == {"generated"}


def config_of_rank(rank, **options):
    return peft.LoraConfig(r=rank, target_modules=PROJECTIONS, init_lora_weights=False, **options)


def test_backward_has_the_scale_of_forward():
    model, plain, report = twins(with_lora(Gated()), rows=8)

    def forward(one, x):
        with peft.helpers.rescale_adapter_scale(one, 0.5):
            return one(x)

    x = tokens(20)
    assert_same(*(step(one, x, partial(forward, one)) for one in (model, plain)))
    assert_same(step(model, x), step(plain, x))
    assert paths_taken(report) == {"generated"}


def seeded(forward, seed=5):
    def run(x):
        torch.manual_seed(seed)
        return forward(x)

    return run


def masks_of(model, x, forward):
    """Where only one token has a gradient, A's is zero in just the columns that it dropped."""
    factors = [model.get_submodule(name).lora_A.default.weight for name in PROJECTIONS]
    y = forward(x)
    rows = [torch.autograd.grad(row.sum(), factors, retain_graph=True) for row in y]
    return [torch.stack([grad.any(0) for grad in grads]) for grads in zip(*rows, strict=True)]


def with_masks(plain, masks, rates):
    for name, mask, rate in zip(PROJECTIONS, masks, rates, strict=True):
        dropout = plain.get_submodule(name).lora_dropout.default
        dropout.forward = partial(torch.mul, mask / (1 - rate))
    return plain


def test_each_projection_has_a_mask_of_its_own():
    model, _, _ = twins(with_lora(Gated(), lora_dropout=0.5))
    x = tokens(48)
    masks = masks_of(model, x, seeded(model))
    later = masks_of(model, x, model)
    samples = [mask[:, :HIDDEN] for mask in (*masks, later[0], masks[0].roll(1, 0))]
    assert all(0.45 < mask.float().mean() < 0.55 for mask in masks)
    for one, other in itertools.combinations(samples, 2):
        assert 0.45 < (one == other).float().mean() < 0.55


@pytest.mark.parametrize("rates", [(0.5, 0.5, 0.5), (0.25, 0, 0.125)], ids=str)
def test_the_masks_are_the_same_in_every_pass_and_for_any_tiles(rates):
    block = with_lora(Gated(), lora_dropout=0.5)
    for name, rate in zip(PROJECTIONS, rates, strict=True):
        block.get_submodule(name).lora_dropout.default.p = rate
    model, plain, _ = twins(block)
    x = tokens(24)
    expected = step(with_masks(plain, masks_of(model, x, seeded(model)), rates), x)
    forwards = [
        model,
        partial(checkpoint, model, use_reentrant=False),
        partial(checkpoint, model, use_reentrant=False, early_stop=False),
        partial(checkpoint, model, use_reentrant=True),
    ]
    for options in ({"rows": 5}, {"count": 2, "keep": "10KB"}, {"keep": "all"}):
        report = tilemlp.patch(model, **options)
        for forward in forwards:
            assert_same(step(model, x, seeded(forward)), expected)
        assert paths_taken(report) == {"generated"}


def test_a_reentrant_checkpoint_of_one_token_is_not_taken_for_decoding():
    """PEFT's masks in its first run would not be the kernels' in its second."""
    model, _, _ = twins(with_lora(Gated(), lora_dropout=0.5))
    x, region = tokens(4, 1), partial(checkpoint, model, use_reentrant=True)
    assert_same(step(model, x, seeded(region)), step(model, x, seeded(model)))


def test_dropout_in_bf16_is_as_exact_as_peft():
    model, plain, _ = twins(with_fp32_adapters(Gated().to(BF16), lora_dropout=0.5), rows=128)
    x = tokens(150, dtype=BF16)
    masks = masks_of(model, x, seeded(model))
    exact = step(with_masks(in_float64(plain), masks, [0.5] * 3), x.double())
    theirs = step(with_masks(plain, masks, [0.5] * 3), x, in_bf16(plain))
    assert_as_exact_as_peft(step(model, x, seeded(in_bf16(model))), theirs, exact)


def test_evaluation_has_no_dropout():
    assert_follows_peft(with_lora(Gated(), lora_dropout=0.5).eval())


def test_checkpointing_computes_nothing_more(c_calls):
    model, plain, _ = twins(with_lora(Gated()), rows=8)
    x = tokens(20)
    actual = step(model, x, partial(checkpoint, lambda x: x + model(x.tanh()), use_reentrant=False))
    assert_same(actual, step(plain, x, lambda x: x + plain(x.tanh())))
    assert [name for name, _ in c_calls] == ["forward", "backward"]


def test_the_flop_counter_sees_the_thin_products():
    model, plain, _ = twins(with_lora(Gated()), keep="all")
    counts = []
    for one in (model, plain):
        with FlopCounterMode(display=False) as counter:
            step(one, tokens(20))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 6 * 2 * 20 * HIDDEN * UNITS


@pytest.mark.parametrize("keep", ["none", "all"])
def test_it_compiles_to_one_graph(c_calls, keep):
    torch._dynamo.reset()
    model, plain, report = twins(with_lora(Gated()), rows=8, keep=keep)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for index, x in enumerate([tokens(20), tokens(33)]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same(step(model, x, compiled), step(plain, x))
    assert c_calls[-1] == ("backward", 33 * (keep == "all"))
    assert report.calls[""]["generated"] == 2


def test_a_compiled_module_follows_its_adapters():
    torch._dynamo.reset()
    model, plain, report = twins(with_lora(Gated()))
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), tokens(9)
    changes = [
        lambda layer: None,
        lambda layer: layer.scale_layer(0.5),
        lambda layer: layer.scale_layer(3),
        lambda layer: layer.enable_adapters(False),
    ]
    for change in changes:
        for one, name in itertools.product((model, plain), PROJECTIONS):
            change(one.get_submodule(name))
        assert_same(step(model, x, compiled), step(plain, x))
    assert report.calls[""]["generated"] == len(changes)


def test_compiled_dropout_draws_a_seed_for_each_step(monkeypatch):
    """On a GPU a traced checkpoint has generators of its own, so eager code draws other seeds."""
    seeds, write = [], Constants.write

    def spy(constants, *args):
        seeds.append(constants.seed.item())
        write(constants, *args)

    monkeypatch.setattr(Constants, "write", spy)
    torch._dynamo.reset()
    model, _, _ = twins(with_lora(Gated(), lora_dropout=0.5))
    region = partial(checkpoint, model, use_reentrant=False)
    compiled, x = torch.compile(lambda x: region(x), backend="aot_eager", fullgraph=True), tokens(9)
    assert error(*(step(model, x, compiled)["y"] for _ in "12")) > 0.01
    assert seeds == [seeds[0]] * 2 + [seeds[2]] * 2


@pytest.mark.skipif(DEVICE != "cuda", reason="CUDA graphs need a GPU")
def test_a_cuda_graph_draws_a_mask_at_each_replay():
    model, _, _ = twins(with_fp32_adapters(Gated().to(BF16), lora_dropout=0.5))
    x, graph, results = tokens(150, dtype=BF16), torch.cuda.CUDAGraph(), []
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
    torch.cuda.synchronize()  # or the seed that capture queued on its own stream may land last
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        graph.replay()
        results.append(y.clone())
    assert results[0].equal(results[2])
    assert error(results[0], results[1]) > 0.01


def test_fp8_keeps_its_limit():
    if not support.has_fp8():
        pytest.skip("FP8 needs a Hopper card")
    model, plain, report = twins(with_fp32_adapters(Gated().to(BF16)), compute="fp8", count=2)
    x = tokens(300, dtype=BF16)
    support.assert_in_fp8(step(model, x), step(in_float64(plain), x.double()))
    assert paths_taken(report) == {"generated"}


def two_active():
    block = peft.get_peft_model(Gated(), config_of_rank(4))
    block.add_adapter("other", config_of_rank(2))
    block.base_model.set_adapter(["default", "other"])
    return block


def hooked(part):
    block = with_lora(Gated())
    block.get_submodule(part).register_forward_hook(lambda _, __, out: out.tanh())
    return block


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: with_lora(Gated(), use_dora=True), "gate has a DoRA adapter"),
        (lambda: support.with_tiled_lora(Gated()), "gate has an adapter with a bias"),
        (lambda: with_lora(Gated(), rank_pattern={"up": 257}), "up has an adapter of rank 257"),
        (two_active, "gate has 2 active adapters"),
        (lambda: with_lora(Gated(), lora_dropout=1.0), "gate has an adapter that drops every"),
        *[
            (partial(hooked, f"up{part}"), "up has a hook")
            for part in ("", ".base_layer", ".lora_A.default", ".lora_dropout.default")
        ],
        (lambda: peft.get_peft_model(Gated(), peft.LoHaConfig(target_modules=["up"])), "up is a "),
    ],
)
def test_what_has_no_kernels_stays_generic_and_says_why(make, reason):
    report = assert_follows_peft(make(), "generic")
    assert not report.generated
    assert reason in str(report)


@pytest.mark.parametrize("home", ["axolotl.kernels.lora", "unsloth.kernels.fast_lora"])
def test_patch_takes_over_from_their_lora_kernels(home):
    def apply_lora_mlp_swiglu(self, x):
        raise AssertionError("their kernels ran")

    theirs = types.FunctionType(apply_lora_mlp_swiglu.__code__, {"__name__": home})
    theirs.__qualname__ = theirs.__name__
    model = with_lora(Gated()).to(DEVICE)
    plain, x = copy.deepcopy(model), tokens(9)
    model.forward = types.MethodType(theirs, model)
    report = tilemlp.patch(model)
    assert_same(step(model, x), step(plain, x))
    assert paths_taken(report) == {"generated"}
    tilemlp.unpatch(model)
    assert model.forward.__func__ is theirs


def test_a_copy_has_adapters_of_its_own():
    model, plain, _ = twins(with_lora(Gated()))
    x, copies = tokens(9), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    nn.init.zeros_(model.up.lora_B.default.weight)
    for one in copies:
        assert_same(step(one, x), step(plain, x))


def test_precompile_covers_the_adapters_on_and_off():
    model, _, _ = twins(with_lora(Gated()))
    names = [path.name for path in tilemlp.precompile(model)]
    assert names == ["libmlp_64x160_fp32_lora.so", "libmlp_64x160_fp32.so"]
