"""Hugging Face's models give the same loss and gradients once patched."""

import copy

import pytest
import tilemlp
import torch
import transformers
from support import DEVICE, HIDDEN, UNITS, assert_same, gradients, paths_taken, step, tokens, twins

SIZES = {
    "vocab_size": 97,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
LLAMA_LIKE = {"intermediate_size": UNITS, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "llama": LLAMA_LIKE,
    "mistral": LLAMA_LIKE,
    "qwen3": LLAMA_LIKE,
    "gemma2": LLAMA_LIKE,
    "phi3": {"intermediate_size": UNITS, "num_key_value_heads": 2},
    "phi": {"intermediate_size": UNITS},
    "falcon": {"ffn_hidden_size": UNITS, "bias": True, "activation": "gelu_new"},
    "bloom": {"hidden_dropout": 0.1},  # whose MLP also takes the residual
    "gpt2": {"n_inner": UNITS},  # with its dropouts on
}


def build(family, **changes):
    keys = SIZES | FAMILIES.get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **keys)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def batch():
    return torch.randint(3, 97, (2, 19), generator=torch.Generator().manual_seed(2)).to(DEVICE)


def train_step(model):
    torch.manual_seed(3)
    loss = model(input_ids=batch(), labels=batch(), use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def lora(model):
    import peft

    torch.manual_seed(4)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_match(family, checkpointed):
    model, plain, report = twins(build(family), rows=16)
    assert (len(report.generated), report.generic, report.skipped) == (2, [], {}), report
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(train_step(model), train_step(plain))
    assert paths_taken(report) == {"generated"}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("patched_first", [False, True])
def test_lora_matches(patched_first, checkpointed):
    base = build("llama").to(DEVICE)
    plain = lora(copy.deepcopy(base))
    if patched_first:
        report = tilemlp.patch(base, rows=16)
    model = lora(base)
    if not patched_first:
        report = tilemlp.patch(model, rows=16)
        assert (len(report.generated), report.generic) == (2, []), report
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(train_step(model), train_step(plain))
    assert paths_taken(report) == {"generated"}

    with model.disable_adapter(), plain.disable_adapter(), torch.no_grad():
        assert_same({"logits": model(batch()).logits}, {"logits": plain(batch()).logits})
    merged, plain = model.merge_and_unload().requires_grad_(), plain.merge_and_unload()
    assert_same(train_step(merged), train_step(plain.requires_grad_()))
    assert paths_taken(report) == {"generated"}


def test_patching_on_the_meta_device():
    plain = build("llama").to(DEVICE)
    with torch.device("meta"):
        model = build("llama")
        report = tilemlp.patch(model)
    assert report.generated == ["model.layers.0.mlp", "model.layers.1.mlp"]
    model.to_empty(device=DEVICE).load_state_dict(plain.state_dict())
    for ours, theirs in zip(model.buffers(), plain.buffers(), strict=True):
        ours.copy_(theirs)
    assert_same(train_step(model), train_step(plain))
    assert paths_taken(report) == {"generated"}


def test_generate_then_save_and_load(tmp_path):
    model, plain, report = twins(build("llama", tie_word_embeddings=True).eval())
    options = {"max_new_tokens": 5, "do_sample": False}
    assert model.generate(batch(), **options).equal(plain.generate(batch(), **options))
    assert paths_taken(report) == {"generated"}
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(loaded.state_dict(), plain.state_dict(), limit=0)


def test_compiles_as_one_graph():
    model, plain, report = twins(build("llama"), rows=16)
    model.model.compile(fullgraph=True, backend="aot_eager")
    assert_same(train_step(model), train_step(plain))
    assert [calls["generated"] for calls in report.calls.values()] == [1, 1]


@pytest.mark.host
def test_a_real_mlp_with_multipliers():
    from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1Config, FalconH1MLP

    sizes = {"hidden_size": HIDDEN, "intermediate_size": UNITS, "mamba_d_ssm": 1024}
    config = FalconH1Config(**sizes, mlp_multipliers=[0.7, 0.3], mlp_bias=True)
    model, plain, report = twins(FalconH1MLP(config), rows=4)
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))
    assert paths_taken(report) == {"generated"}


@pytest.mark.host
def test_an_mlp_written_into_its_decoder_layer_is_reported():
    with pytest.warns(UserWarning, match="changed nothing"):
        report = tilemlp.patch(build("opt", ffn_dim=UNITS))
    assert list(report.skipped) == [f"model.decoder.layers.{i}" for i in range(2)]
