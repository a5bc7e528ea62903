"""`tilemlp import` against the models that transformers builds.

Each family is built small, once as it is and once for each key that might bear on its MLP. With
every weight and bias set to one constant, the MLP's output depends on its widths, gate, biases,
activation and scale, and must be what the imported spec gives.
"""

import functools
import importlib
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from lupa.lua54 import LuaRuntime

pytestmark = pytest.mark.host

LUA = LuaRuntime()
LUA.execute(
    "package.path = ... .. '/?.lua;' .. ... .. '/?/init.lua'",
    str(Path(__file__).resolve().parents[2] / "gen"),
)
FAMILIES = LUA.eval("(require('tilemlp.import.families'))")
WEIGHT, INPUTS = 2**-7, [-9.0, -1.5, 0.5, 2.0, 9.0]
IMPORT = LUA.eval("""function(config)
  local spec, remarks = require("tilemlp.import.config")(config)
  return { spec = spec, remarks = table.concat(remarks, "; ") }
end""")
OUTPUT = LUA.eval("""function(spec, x, weight)
  local checked = assert(require("tilemlp").load(spec))
  local bias = checked.bias and weight or 0
  local z = checked.hidden * weight * x + bias
  local named = require("tilemlp.expression.trace").functions[checked.activation]
  local value = named and named(z) * (checked.gated and z or 1) or spec.activation(z, z)
  return checked.output_scale * (checked.intermediate * weight * value + bias)
end""")

SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim"], 128),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "decoder_ffn_dim"], 40),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "n_heads"], 4),
    **dict.fromkeys(["num_heads", "encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 8),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 1),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    "head_dim": 32,
    "moe_intermediate_size": 24,
    "intermediate_size_mlp": 56,
}
NEEDED = {
    "gpt_neo": {"attention_types": [[["global"], 1]]},
    "nemotron_h": {"hybrid_override_pattern": "-"},
}
# Keys by which a layer, and not the MLP's own class, may choose or size its MLP.
SUSPECTS = re.compile(r"inner|ffn_|_act$|^activation(_f|$)|^(mlp|use|enable|no)_bias|expansion")
CHOICES = {
    "first_k_dense_replace": [{"first_k_dense_replace": 0}, {"first_k_dense_replace": 1}],
    "decoder_sparse_step": [
        {"decoder_sparse_step": 2},
        {"mlp_only_layers": [0]},
        {"num_experts": 0},
    ],
    "moe_layers": [{"moe_layers": []}, {"moe_layers": [0]}, {"interleave_moe_layer_step": 2}],
    "moe_latent_size": [
        {"hybrid_override_pattern": "E"},
        {"hybrid_override_pattern": "E", "moe_latent_size": 32},
        {"layers_block_type": ["moe"]},
    ],
    "feed_forward_proj": [{"feed_forward_proj": f} for f in ("gated-gelu", "gated-silu", "gelu")],
    "swiglu_limit": [{"swiglu_limit": float("inf")}],
    "slow_but_exact": [{"slow_but_exact": True, "pretraining_tp": 2}, {"n_embed": 256}],
    "ffn_hidden_size": [{"n_embed": 256}],
}
REFUSED = {"bloom": {"slow_but_exact"}, "mpt": {"expansion_ratio", "no_bias"}}
MLP_CLASS = re.compile(r"(?<!GptOss)MLP$|FFN$|ActDense$|Intermediate$|Experts$")


@functools.cache
def model_class(config_class):
    """The family's bare model, which for a language model within a larger one has no auto class."""
    module = importlib.import_module(config_class.__module__.replace("configuration", "modeling"))
    stem = config_class.__name__.removesuffix("Config")
    return getattr(module, f"{stem}Model")


def build(config_class, keys):
    with torch.device("meta"):
        return model_class(config_class)(config_class(**keys))


def find_mlp(model):
    """A dense MLP if there is one, or else experts: its modules, and a function that runs it."""
    modules = dict(model.named_modules())
    for name, layer in modules.items():
        if "decoder" in name and hasattr(layer, "fc1"):
            return run_in_turn(layer.fc1, layer.activation_fn, layer.fc2)
        if hasattr(layer, "intermediate"):
            return run_in_turn(layer.intermediate, layer.output.dense)
    found = [
        m for n, m in modules.items() if MLP_CLASS.search(type(m).__name__) and "shared" not in n
    ]
    mlp = min(found, key=lambda module: type(module).__name__.endswith("Experts"))
    kind, first = type(mlp).__name__, torch.zeros(len(INPUTS), 1, dtype=torch.long)
    if kind == "Llama4TextExperts":
        return mlp, lambda x: mlp(x[0].repeat(mlp.num_experts, 1))[: len(INPUTS)]
    if kind.endswith("Experts"):
        mlp.config._experts_implementation = "eager"
        return mlp, lambda x: mlp(x[0], first, torch.ones(len(INPUTS), 1, dtype=x.dtype))
    if kind in ("BloomMLP", "MptMLP"):
        return mlp, lambda x: mlp(x, torch.zeros_like(x))
    return mlp, mlp


def run_in_turn(*modules):
    return (torch.nn.Sequential(*modules),) * 2


def outputs_of(model, hidden):
    mlp, run = find_mlp(model)
    mlp.to_empty(device="cpu").double().eval().requires_grad_(False)
    for parameter in mlp.parameters():
        parameter.fill_(WEIGHT)
    x = torch.tensor(INPUTS, dtype=torch.float64)[None, :, None].repeat(1, 1, hidden)
    return run(x)[..., 0].flatten().tolist()


def keys_that_the_mlp_reads(config_class, keys, monkeypatch):
    read, real = set(), config_class.__getattribute__

    def spy(config, key):
        if MLP_CLASS.search(sys._getframe(1).f_code.co_qualname.partition(".")[0]):
            read.add(key)
        return real(config, key)

    with monkeypatch.context() as patch:
        patch.setattr(config_class, "__getattribute__", spy)
        build(config_class, keys)
    return read


def other_value(key, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return "mish"
    if key == "mlp_multipliers":
        return [0.5, 0.25]
    return 48 if value is None else value * 2 if isinstance(value, int) else value * 0.75


def variations(config_class, keys, monkeypatch):
    config = config_class(**keys)
    names = keys_that_the_mlp_reads(config_class, keys, monkeypatch)
    names |= {key for key in config.to_dict() if SUSPECTS.search(key)} | {"hidden_size"}
    yield {}
    for key in sorted(names):
        value = getattr(config, key)
        if key == "mlp_multipliers" or isinstance(value, int | float | str | None):
            yield {key: other_value(key, value)}
    for key, choices in CHOICES.items():
        yield from choices if hasattr(config, key) else []


def imported(config):
    return IMPORT(LUA.table_from(config, recursive=True))


@pytest.mark.parametrize("family", sorted(FAMILIES.text))
def test_each_key_that_the_model_reads_is_read_or_refused(family, monkeypatch):
    config_class = transformers.CONFIG_MAPPING[family]
    fields = config_class.__dataclass_fields__
    base = {key: size for key, size in SMALL.items() if key in fields} | NEEDED.get(family, {})
    refused = set()
    for change in variations(config_class, base, monkeypatch):
        keys = base | change
        result = imported({"model_type": family, **keys})
        if result.spec is None:
            refused.add(result.remarks.partition(":")[0])
            continue
        expected = outputs_of(build(config_class, keys), result.spec.hidden)
        got = [OUTPUT(result.spec, x, WEIGHT) for x in INPUTS]
        assert got == pytest.approx(expected, rel=1e-6, abs=1e-7), change
    assert refused == REFUSED.get(family, set())


@pytest.mark.parametrize("family", sorted(FAMILIES.text))
def test_sizes_that_a_nested_config_omits_are_those_of_transformers(family):
    written_out = transformers.CONFIG_MAPPING[family]().to_dict()
    full = imported(written_out).spec
    bare = imported({"model_type": "llava", "text_config": {"model_type": family}}).spec
    for key in ("hidden", "intermediate", "bias", "gated"):
        assert bare[key] == full[key], key


@pytest.mark.parametrize("family", sorted(FAMILIES.multimodal))
def test_a_text_config_without_a_type_is_of_the_family_that_transformers_takes(family):
    config = transformers.CONFIG_MAPPING[family](text_config={})
    assert config.text_config.model_type == FAMILIES.multimodal[family]
