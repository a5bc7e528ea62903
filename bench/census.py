"""What `patch` does with every causal language model in transformers: `python -m bench.census`.

Each model is built on the meta device from its default configuration, cut down to a few layers.
Its towers for images and sound are patched and printed, but not counted. The exit status is 1 if
`patch` raises on any model, or if too few of the dense ones are generated, wholly or in part, or
if too few mixtures have all their routed experts generated.
"""

import argparse
import os
import re
import sys
import warnings
from collections import Counter
from typing import Any, NamedTuple

import tilemlp
import torch
from torch import nn

LAYERS = 6  # past the dense layers with which a mixture of experts may start
DENSE_GOAL, ROUTED_GOAL = 0.9, 0.85

DENSE, LOOSE, ROUTED = "dense", "no MLP module", "routed experts"
OUTCOMES = ("generated", "partly", "generic", "skipped", "crashed")

_MLP = re.compile(r"mlp|ffn|feed_?forward|experts", re.IGNORECASE)
_TOWER = re.compile(r"vision|visual|image|audio")

# What some default configurations leave open, so that their models cannot be built.
_HEADS = {"head_dim": 128, "num_key_value_heads": 8}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 64, "compress_ratio": 4}
_QWEN4 = {f"indexer_{key}": value for key, value in _INDEXER.items()}
_NO_LAYER_INPUTS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
MISSING_KEYS: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma4_assistant": {"text_config": {"model_type": "gemma4_text", **_NO_LAYER_INPUTS}},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS,
    "lfm2_moe": {"layer_types": ["full_attention"] * LAYERS, "num_hidden_layers": LAYERS},
    "ministral": _HEADS,
    "nemotron": _HEADS,
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "reformer": {"is_decoder": True},
}


class Entry(NamedTuple):
    kind: str
    outcome: str
    details: list[str]
    has_experts_generated: bool = False


def with_decoder_alone(model_type: str) -> nn.Module:
    import transformers

    stem = model_type.title().replace("_", "")
    config = getattr(transformers, f"{stem}DecoderConfig")(num_hidden_layers=LAYERS)
    with torch.device("meta"):
        return getattr(transformers, f"{stem}ForCausalLM")(config)


def build(model_type: str) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    def with_layers(most: int | None) -> nn.Module:
        config: Any = AutoConfig.for_model(model_type, **MISSING_KEYS.get(model_type, {}))
        text = config.get_text_config()
        if most and (getattr(text, "num_hidden_layers", None) or 0) > most:
            text.num_hidden_layers = most
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config)

    if model_type.startswith("musicgen"):  # whose language model is one part of three
        return with_decoder_alone(model_type)
    try:
        return with_layers(LAYERS)
    except Exception:  # some configurations tie other keys to the depth
        return with_layers(None)


def mlps_of(model: nn.Module) -> dict[str, str]:
    """Classes by name. Names alone decide, so that `patch` has no say in what it is held to."""
    return {
        name: type(module).__name__
        for name, module in model.named_modules()
        if _MLP.search(f"{name} {type(module).__name__}") and not _TOWER.search(name)
    }


def routed_among(mlps: dict[str, str]) -> set[str]:
    return {
        name
        for name, kind in mlps.items()
        if name.endswith(".experts") or (kind.endswith("Experts") and "Shared" not in kind)
    }


def kind_of(mlps: dict[str, str]) -> str:
    if routed_among(mlps):
        return ROUTED
    return DENSE if mlps else LOOSE


def survey(model: nn.Module) -> Entry:
    mlps = mlps_of(model)
    kind = kind_of(mlps)
    try:
        report = tilemlp.patch(model)
    except Exception as error:
        return Entry(kind, "crashed", [f"{type(error).__name__}: {error}"])
    generated, generic, skipped = (
        any(name in mlps for name in names)
        for names in (report.generated, report.generic, report.skipped)
    )
    if generated:
        outcome = "partly" if generic or skipped else "generated"
    else:
        outcome = "generic" if generic else "skipped"
    lines = str(report).replace("; never ran", "").splitlines()
    details = [line.strip() for line in lines[1:]]
    return Entry(kind, outcome, details, routed_among(mlps) <= set(report.generated))


def print_totals(entries: dict[str, Entry], unbuilt: list[str]) -> None:
    counts = Counter((entry.kind, entry.outcome) for entry in entries.values())
    print(f"\n| models | all | {' | '.join(OUTCOMES)} |\n|---|---|{'---|' * len(OUTCOMES)}")
    for kind in (DENSE, LOOSE, ROUTED):
        row = [counts[kind, outcome] for outcome in OUTCOMES]
        print(f"| {kind} | {sum(row)} | {' | '.join(map(str, row))} |")
    for kind in (DENSE, ROUTED):
        left = [
            name for name, one in entries.items() if one.kind == kind and one.outcome != "generated"
        ]
        print(f"\n{kind}, not wholly generated: {', '.join(left) or 'none'}")
    print(f"\ntransformers cannot build {len(unbuilt)} from their defaults: {', '.join(unbuilt)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="such as llama; by default, all")
    chosen = parser.parse_args().model_types

    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as known

    if unknown := [name for name in chosen if name not in known]:
        parser.error(f"transformers has no causal language model of type {', '.join(unknown)}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    print(f"transformers {transformers.__version__}, PyTorch {torch.__version__}")

    entries, unbuilt = {}, []
    for name in chosen or sorted(known):
        try:
            model = build(name)
        except Exception as error:
            unbuilt.append(name)
            print(
                f"{name}: not built: {type(error).__name__}: {' '.join(str(error).split())[:100]}"
            )
            continue
        entry = entries[name] = survey(model)
        print(f"{name} ({entry.kind}): {entry.outcome}", *entry.details, sep="\n  ", flush=True)
    print_totals(entries, unbuilt)

    dense = Counter(entry.outcome for entry in entries.values() if entry.kind == DENSE)
    print(
        f"\nOf {dense.total()} dense models, {dense['generated']} are wholly generated and "
        f"{dense['partly']} in part; the goal is {DENSE_GOAL:.0%}"
    )
    mixtures = {name: entry for name, entry in entries.items() if entry.kind == ROUTED}
    left = [name for name, entry in mixtures.items() if not entry.has_experts_generated]
    print(
        f"Of {len(mixtures)} mixtures of experts, {len(mixtures) - len(left)} have their routed "
        f"experts generated; the goal is {ROUTED_GOAL:.0%}. The others: {', '.join(left) or 'none'}"
    )
    is_enough = dense["generated"] + dense["partly"] >= DENSE_GOAL * dense.total()
    is_enough = is_enough and len(mixtures) - len(left) >= ROUTED_GOAL * len(mixtures)
    return int(not is_enough or any(one.outcome == "crashed" for one in entries.values()))


if __name__ == "__main__":
    sys.exit(main())
