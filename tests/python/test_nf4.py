"""bitsandbytes' 4-bit layers on the generated path, alone and under PEFT's adapters."""

import re
import runpy
import sys
from functools import partial

import pytest
import tilemlp
import torch
from adapted import assert_as_exact_as_peft, in_4_bits, in_float64, qlora, quantised, widened
from support import DEVICE, Gated, assert_same, paths_taken, step, tokens, twins, with_lora
from torch import nn
from torch.utils.checkpoint import checkpoint

BF16 = torch.bfloat16
SIDE = 200  # rows that end inside a block of 64, and more blocks than the 256 of one nested scale

every_storage = pytest.mark.parametrize(
    "options",
    [{"nested": False}, {"nested": True}, {"nested": True, "storage": BF16}],
    ids=["single", "double", "as-bf16"],
)


@every_storage
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=["fp32", "bf16"])
def test_the_widened_weights_are_bitsandbytes_bit_for_bit(dtype, options):
    """The other weight and x are the identity, which NF4 holds exactly, so y is the weight."""
    eye, unit = torch.eye(SIDE, dtype=dtype), nn.Linear(SIDE, SIDE, False)
    unit.weight.data = eye
    unit = in_4_bits(unit, nested=False)
    layer = in_4_bits(nn.Linear(SIDE, SIDE, False, dtype=dtype), **options)
    as_up, as_down = nn.Sequential(layer, nn.ReLU(), unit), nn.Sequential(unit, nn.ReLU(), layer)
    report = tilemlp.patch(nn.ModuleList([as_up, as_down]))
    x = eye.to(DEVICE)
    assert as_down(x).T.equal(widened(layer))
    assert (as_up(x) - as_up(-x)).T.equal(widened(layer))
    assert paths_taken(report) == {"generated"}


@every_storage
@pytest.mark.parametrize("keep", ["none", "all"])
def test_qlora_is_pefts(options, keep):
    model, plain, report = twins(qlora(**options), rows=8, keep=keep)
    x = tokens(2, 13)
    assert_same(step(model, x), step(plain, x))
    assert paths_taken(report) == {"generated"}
    assert "LoRA of rank 4, NF4" in str(report)


@pytest.mark.parametrize("given", [BF16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("autocast", [False, True])
def test_qlora_in_bf16_is_as_exact_as_peft(given, autocast):
    """x is fp32 after PEFT's `prepare_model_for_kbit_training`."""
    model, plain, report = twins(qlora(BF16), count=4)
    x = tokens(1000, dtype=given)
    exact = step(in_float64(plain), x.double())
    context = torch.autocast(DEVICE, BF16, enabled=autocast)
    assert_as_exact_as_peft(*(step(one, x, context(one.__call__)) for one in (model, plain)), exact)
    assert paths_taken(report) == {"generated" if autocast or given == BF16 else "generic"}


def test_weights_and_adapters_may_arrive_after_patch(c_calls):
    model, plain, report = twins(Gated(), rows=8)
    x = tokens(20)
    for change in (quantised, with_lora):
        for one in (model, plain):
            torch.manual_seed(1)
            change(one)
        actual = step(model, x, partial(checkpoint, model, use_reentrant=False))
        assert_same(actual, step(plain, x))
    assert [name for name, _ in c_calls] == ["forward", "backward"] * 2
    assert paths_taken(report) == {"generated"}


@pytest.mark.filterwarnings("ignore:.*erge lora module to 4-bit")
def test_disabled_and_merged_adapters():
    model, plain, report = twins(qlora())
    x = tokens(20)
    changes = [("enable_adapters", False), ("enable_adapters", True), ("merge",), ("unmerge",)]
    for method, *args in changes:
        for layer in (part for one in (model, plain) for part in (one.gate, one.up, one.down)):
            getattr(layer, method)(*args)
        assert_same(step(model, x), step(plain, x))
    assert paths_taken(report) == {"generated"}


def test_qlora_compiles_to_one_graph():
    torch._dynamo.reset()
    model, plain, report = twins(qlora(), keep="all")
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), tokens(20)
    assert_same(step(model, x, compiled), step(plain, x))
    assert report.calls[""]["generated"] == 1


def test_an_input_of_the_wrong_width_is_named():
    model, _, _ = twins(qlora())
    with pytest.raises(ValueError, match=r"x has shape \(3, 63\), but the hidden size is 64"):
        model(tokens(3)[:, 1:])


def only_down():
    block = Gated()
    block.down = in_4_bits(block.down)
    return block


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: qlora(quant_type="fp4"), "gate is quantised as fp4"),
        (lambda: qlora(blocksize=128), "gate is quantised in blocks of 128"),
        (only_down, "only some of its layers are 4-bit"),
    ],
)
def test_other_4_bit_layers_stay_generic_and_say_why(make, reason):
    model, plain, report = twins(make(), rows=8)
    x = tokens(20)
    assert_same(step(model, x), step(plain, x))
    assert (report.generic, paths_taken(report)) == ([""], {"generic"})
    assert reason in str(report)


@pytest.mark.filterwarnings("ignore")
def test_a_model_as_transformers_loads_it(tmp_path):
    import peft
    import transformers
    from test_models import build, lora, train_step

    build("llama").save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, device_map=DEVICE)
    model, plain = (load(tmp_path, quantization_config=config) for _ in "12")
    report = tilemlp.patch(model, rows=16)
    model, plain = (lora(peft.prepare_model_for_kbit_training(one)) for one in (model, plain))
    assert_same(train_step(model.train()), train_step(plain.train()))
    assert paths_taken(report) == {"generated"}


@pytest.mark.host
@pytest.mark.parametrize("flags", [[], ["--nf4"]], ids=["lora", "qlora"])
def test_the_example_trains_adapters(flags, tmp_path, monkeypatch, capsys):
    from test_package import ROOT, save_tiny_model

    save_tiny_model(tmp_path)
    options = [f"--model={tmp_path}", "--lora=4", "--steps=8", "--learning-rate=3e-2", *flags]
    monkeypatch.setattr(sys, "argv", ["finetune.py", *options, f"--output={tmp_path / 'out'}"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert f"LoRA of rank 4{', NF4' * len(flags)}; calls: 8 generated" in printed
    first, last = map(float, re.search(r"loss: (\S+) -> (\S+)", printed).groups())
    assert last < 0.8 * first
    assert (tmp_path / "out/adapter_model.safetensors").exists()
