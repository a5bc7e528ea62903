"""Tiny mixtures of experts, and a reference for the layer. They share a few bundles."""

import torch
from support import COUNT, DEVICE, HIDDEN, TOP_K, UNITS, WIDTH
from torch.nn import functional

VOCABULARY = 97

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": UNITS,
    "moe_intermediate_size": WIDTH,
    "num_experts_per_tok": TOP_K,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_LOCAL = {"num_local_experts": COUNT, "intermediate_size": WIDTH}
_GROUPED = {"n_routed_experts": COUNT, "n_group": 1, "topk_group": 1}
_SHARED = {**_GROUPED, "n_shared_experts": UNITS // WIDTH, "first_k_dense_replace": 0}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
FAMILIES = {
    "qwen3_moe": {"num_experts": COUNT, "norm_topk_prob": True},
    "qwen2_moe": {"num_experts": COUNT, "shared_expert_intermediate_size": UNITS},
    "mixtral": _LOCAL,
    "deepseek_v3": {**_SHARED, **_LATENT, "v_head_dim": 16},
    "glm4_moe": _SHARED,
    "gpt_oss": _LOCAL,
    "nemotron_h": {
        **_GROUPED,
        "layers_block_type": ["attention", "moe", "moe"],
        "num_hidden_layers": 3,
        "moe_shared_expert_intermediate_size": UNITS,
    },
}


def build(family, implementation=None, **changes):
    import transformers

    config = transformers.AutoConfig.for_model(
        family, **_SIZES | FAMILIES.get(family, {}) | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation=implementation
    )
    for experts in experts_of(model).values():
        for param in experts.parameters():  # the biases too
            torch.nn.init.normal_(param, std=0.1)
        if family == "gpt_oss":
            experts.limit = 0.5  # which these small values reach
    return model


def experts_of(model):
    return {name: one for name, one in model.named_modules() if name.endswith(".experts")}


def one_module(family="qwen3_moe", implementation="eager"):
    return next(iter(experts_of(build(family, implementation)).values()))


def routing(tokens, seed=0):
    """Uneven: the first expert is the likeliest, and the last gets no row."""
    generator = torch.Generator().manual_seed(seed)
    odds = torch.arange(COUNT - 1.0, -1, -1).square().expand(tokens + 1, -1)
    index = torch.multinomial(odds, TOP_K, generator=generator)[:tokens]
    return index.to(DEVICE), torch.rand(tokens, TOP_K, generator=generator).to(DEVICE)


def swiglu(x, gate_up, down):
    gate, up = (gate_up @ x).chunk(2)
    return down @ (functional.silu(gate) * up)


def one_by_one(x, index, weights, expert, *stacks):
    """`expert` takes one token, and one expert's slice of each of the stacks."""
    y = x * 0 + sum(one.sum() * 0 for one in (weights, *stacks))  # so that all have a gradient
    for token, row in enumerate(index.tolist()):
        for place, chosen in enumerate(row):
            if 0 <= chosen < len(stacks[0]):
                answer = expert(x[token], *(stack[chosen] for stack in stacks))
                y[token] += weights[token, place] * answer
    return y


def results(function, **inputs):
    """y, and the gradient of each of the inputs."""
    inputs = {name: one.detach().requires_grad_() for name, one in inputs.items()}
    y = function(**inputs)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y))
    return {"y": y.detach()} | {name: one.grad for name, one in inputs.items()}


def step(module, x, index, weights, forward=None):
    """The same for a module, with its parameters' gradients."""
    call = module if forward is None else forward
    found = results(lambda x, weights: call(x, index, weights), x=x, weights=weights)
    found |= {name: one.grad for name, one in module.named_parameters() if one.grad is not None}
    module.zero_grad()
    return found
