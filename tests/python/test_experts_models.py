"""`patch` on transformers' mixtures of experts, and on modules that only look like theirs."""

import copy
import io

import pytest
import routed
import tilemlp
import torch
from routed import build, experts_of, one_module, routing, step
from support import (
    COUNT,
    DEVICE,
    GPT_OSS,
    HIDDEN,
    TOP_K,
    WIDTH,
    assert_as_exact,
    assert_same,
    paths_taken,
    tokens,
    twins,
)
from test_models import batch, train_step
from tilemlp._patching.experts import examine
from torch import nn
from torch.nn import functional


def assert_generated(model, report, calls=1):
    names = list(experts_of(model))
    assert len(names) == 2
    assert [name for name in report.generated if name in names] == names
    assert [report.calls[name]["generated"] for name in names] == [calls] * 2
    assert paths_taken(report) == {"generated"}
    assert not report.skipped


@pytest.mark.parametrize("family", routed.FAMILIES)
def test_loss_and_gradients(family):
    model, plain, report = twins(build(family), rows=32)
    assert_same(train_step(model), train_step(plain), limit=3e-5)
    assert_generated(model, report)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_checkpointed_layer_does_not_run_its_experts_again(family, c_calls):
    model, plain, _ = twins(build(family, output_router_logits=True))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(train_step(model), train_step(plain), limit=3e-5)
    assert [name for name, _ in c_calls] == ["forward"] * 2 + ["backward"] * 2


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_exact_as_unpatched(family, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    module = one_module(family).bfloat16().to(dtype)
    if family == "gpt_oss":
        # As for its real 7, bf16 rounds to this bound equally from both sides. At a power of two
        # the error would depend on the slope at the bound, which PyTorch's releases differ on.
        module.limit = 0.4375
    module, plain, report = twins(module)
    x, (index, weights) = tokens(300, dtype=torch.bfloat16).to(dtype), routing(300)
    exact = step(copy.deepcopy(plain).double(), x.double(), index, weights.double())
    if family == "gpt_oss" and autocast:
        # Its fp32 bias widens the product again. We round their sum, as nn.Linear would.
        activate = plain._apply_gate
        plain._apply_gate = lambda gate_up: activate(gate_up.bfloat16().float())
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        assert_as_exact(step(module, x, index, weights), step(plain, x, index, weights), exact)
    assert paths_taken(report) == {"generated"}


@pytest.mark.host
def test_a_family_with_clamps_of_its_own():
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as source

    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "n_routed_experts": COUNT}
    module = source.DeepseekV4Experts(source.DeepseekV4Config(**sizes, swiglu_limit=0.5))
    for param in module.parameters():
        nn.init.normal_(param, std=0.1)
    module, plain, report = twins(module)
    inputs = tokens(9), *routing(9)
    assert_same(step(module, *inputs), step(plain, *inputs))
    assert "6 routed experts, function(gate, up) return silu(min(gate, 0.5)) *" in str(report)


@pytest.mark.parametrize("frozen", [["gate_up_proj"], ["gate_up_proj", "down_proj"]])
def test_frozen_experts(frozen):
    model = build("qwen3_moe")
    for name, param in model.named_parameters():
        param.requires_grad_(name.rpartition(".")[2] not in frozen)
    model, plain, report = twins(model)
    assert_same(train_step(model), train_step(plain), limit=3e-5)
    assert_generated(model, report)


@pytest.mark.parametrize("patched_first", [False, True])
def test_adapters_on_the_experts(patched_first, monkeypatch):
    import peft

    def adapted(model):
        torch.manual_seed(4)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return peft.get_peft_model(model, config)

    model = build("qwen3_moe").to(DEVICE)
    plain = adapted(copy.deepcopy(model))
    if patched_first:
        report, model = tilemlp.patch(model), adapted(model)
    else:
        report = tilemlp.patch(model := adapted(model))
    expected, twin = train_step(plain), copy.deepcopy(model)
    assert_same(train_step(twin), expected, limit=3e-5)  # which is examined beneath its adapters

    monkeypatch.setattr(examine, "examine", lambda *_: pytest.fail("it was examined again"))
    for one in (model, twin):
        assert_same(train_step(one), expected, limit=3e-5)
        with one.disable_adapter(), plain.disable_adapter():
            assert_same({"": one(batch()).logits}, {"": plain(batch()).logits})
    assert len(report.generated) == 2
    assert paths_taken(report) == {"generated"}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_like_blocks_compile_into_one_whole_graph(family):
    torch._dynamo.reset()
    model, plain, report = twins(build(family))
    blocks = [layer.mlp for layer in model.model.layers]
    for block in blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    blocks[0](tokens(2, 19).requires_grad_() * 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(train_step(model), train_step(plain), limit=3e-5)
    assert [calls["generated"] for calls in report.calls.values()] == [2, 1]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_clamp_that_changes_after_patch(compiled):
    torch._dynamo.reset()
    module = one_module("gpt_oss", "grouped_mm")
    module.limit = 100.0
    module, plain, _ = twins(module)
    forward = torch.compile(module, backend="eager", fullgraph=True) if compiled else module
    inputs = tokens(9), *routing(9)
    module.limit = plain.limit = 0.5
    assert_same(step(module, *inputs, forward), step(plain, *inputs))
    module._apply_gate = plain._apply_gate = lambda both: both[..., ::2].sin()
    with pytest.warns(UserWarning, match="untiled, because it calls sin"):
        assert_same(step(module, *inputs), step(plain, *inputs))


def test_a_gate_that_only_grouped_mm_calls_is_followed(monkeypatch):
    module, plain, _ = twins(one_module(implementation="grouped_mm"))
    monkeypatch.setattr(type(module), "_apply_gate", lambda _, both: both[:, WIDTH:].sin())
    inputs = tokens(9), *routing(9)
    with pytest.warns(UserWarning, match="untiled, because it calls sin"):
        assert_same(step(module, *inputs), step(plain, *inputs))


def test_keywords_copies_generating_and_unpatching():
    model, plain, report = twins(build("mixtral").eval())
    options = {"max_new_tokens": 3, "do_sample": False}
    assert model.generate(batch(), **options).equal(plain.generate(batch(), **options))
    assert_generated(model, report, calls=3)

    module, unpatched = (next(iter(experts_of(one).values())) for one in (model, plain))
    x, (index, weights) = tokens(9), routing(9)
    saved = io.BytesIO()
    torch.save(module, saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    y = loaded(x, top_k_weights=weights, top_k_index=index)
    assert_same({"y": y}, {"y": unpatched(x, index, weights)})
    assert loaded.forward.__self__.calls["generated"] == 4
    tilemlp.unpatch(model)
    assert "forward" not in vars(module)


def test_a_hook_on_the_activation_is_not_passed_over():
    module, plain, report = twins(one_module())
    for one in (module, plain):
        one.act_fn.register_forward_hook(lambda _, args, y: 2 * y)
    inputs = tokens(9), *routing(9)
    with pytest.warns(UserWarning, match="act_fn has a hook"):
        assert_same(step(module, *inputs), step(plain, *inputs))
    assert paths_taken(report) == {"untiled"}


@pytest.mark.host
def test_precompile_finds_the_bundle_without_weights(monkeypatch):
    from tilemlp._building import cache

    with torch.device("meta"):
        model = build("gpt_oss")
    assert f"6 routed experts, {GPT_OSS}, gated (interleaved)" in str(tilemlp.patch(model))
    (path,) = tilemlp.precompile(model, target="cpu")
    assert path.name == f"libmoe_{TOP_K}of{COUNT}_{HIDDEN}x{WIDTH}_fp32.so"
    monkeypatch.setattr(cache, "_compile", lambda *_: pytest.fail("it compiled another"))
    train_step(twins(build("gpt_oss"))[0])


@pytest.mark.host
def test_ligers_experts_are_taken_over():
    swiglu = pytest.importorskip("liger_kernel.transformers.swiglu")
    plain = one_module()
    module = swiglu.LigerExperts(plain.config)
    module.load_state_dict(plain.state_dict())
    report, inputs = tilemlp.patch(module), (tokens(9), *routing(9))
    assert_same(step(module, *inputs), step(plain, *inputs))
    assert paths_taken(report) == {"generated"}


@pytest.mark.host
def test_fp8_leaves_experts_to_a_patch_of_their_own():
    model = build("qwen2_moe").bfloat16()
    with pytest.warns(UserWarning, match="routed experts have no FP8 kernels"):
        assert list(tilemlp.patch(model, compute="fp8").skipped) == list(experts_of(model))
    assert all(tilemlp.patch(one).generated == [""] for one in experts_of(model).values())


class Experts(nn.Module):
    """As a model outside transformers might write them."""

    def __init__(self, count=COUNT):
        super().__init__()
        self.hidden_size = HIDDEN
        self.gate_up_proj = nn.Parameter(torch.randn(count, 2 * WIDTH, HIDDEN) / 8)
        self.down_proj = nn.Parameter(torch.randn(count, HIDDEN, WIDTH) / 8)

    def answer(self, x, expert):
        gate, up = (x @ self.gate_up_proj[expert].T).chunk(2, -1)
        return (functional.silu(gate) * up) @ self.down_proj[expert].T

    def forward(self, x, index, weights):
        x = x.view(-1, self.hidden_size)
        shares = [(weights * (index == one)).sum(-1, True) for one in range(len(self.down_proj))]
        return sum(share * self.answer(x, one) for one, share in enumerate(shares))


def test_experts_outside_transformers():
    module, plain, report = twins(Experts())
    inputs = tokens(9), *routing(9)
    assert_same(step(module, *inputs), step(plain, *inputs))
    assert paths_taken(report) == {"generated"}


class Normalising(Experts):
    def forward(self, x, index, weights):
        return super().forward(x, index, weights.softmax(-1))


class Detaching(Experts):
    def forward(self, x, index, weights):
        return super().forward(x, index, weights.detach())


class OneDiffers(Experts):
    def answer(self, x, expert):
        return x if expert == 99 else super().answer(x, expert)


class DroppingInTraining(Experts):
    def answer(self, x, expert):
        return functional.dropout(super().answer(x, expert), 0.1, self.training)


class WithCapacity(Experts):
    """In training an expert takes at most twice its share of the rows."""

    def forward(self, x, index, weights):
        visits = functional.one_hot(index.flatten())
        places = (visits.cumsum(0) * visits).sum(1).view_as(index)
        is_late = places > 2 * index.numel() / len(self.down_proj)
        return super().forward(x, index, weights * ~(is_late & self.training))


class IdentityBeyond(Experts):
    def forward(self, x, index, weights):
        return super().forward(x, index, weights) + x * (weights * (index >= COUNT)).sum(-1, True)


class Unrouted(Experts):
    def forward(self, x):
        return self.answer(x, 0)


def holding(**attributes):
    module = Experts()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@pytest.mark.host
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Normalising, "something other than a weighted sum"),
        (Detaching, "something other than a weighted sum"),
        (lambda: OneDiffers(100), "something other than a weighted sum"),
        (DroppingInTraining, "something other than a weighted sum"),
        (WithCapacity, "something other than a weighted sum"),
        (lambda: WithCapacity(64), "something other than a weighted sum"),
        (IdentityBeyond, "gives a meaning to an index beyond its weights"),
        (Unrouted, "does not take a routing"),
        (lambda: Experts(1025), "there are 1025 experts"),
        (lambda: Experts().double(), "no kernels for torch.float64"),
        (lambda: holding(norm=nn.LayerNorm(HIDDEN)), "it also holds norm.weight"),
        (lambda: holding(act_fn=torch.sin), "it calls sin"),
        (lambda: holding(down_proj=nn.Parameter(torch.ones(2, 3, 4))), r"down_proj [2, 3, 4]"),
        (lambda: holding(forward=lambda *_: None), "something else replaced its forward"),
        (lambda: nn.ModuleList([nn.Linear(2, 2)]), "modules of their own"),
    ],
)
def test_what_cannot_be_generated_is_reported(make, reason):
    model = nn.ModuleDict({"experts": make()})
    with pytest.warns(UserWarning, match="changed nothing"):
        report = tilemlp.patch(model)
    assert reason in report.skipped["experts"]
