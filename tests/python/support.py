"""Small models, and their comparison with an unpatched twin."""

import copy
import os
import warnings

import tilemlp
import torch
from tilemlp._paths.layer import Form, Layer
from torch import nn

DEVICE = os.environ.get("TILEMLP_TEST_DEVICE", "cpu")
HIDDEN, UNITS = 64, 160
CLAMPED = "function(gate, up) return silu(min(gate, 0.5)) * (up + 1) end"

# Every bundle that the tests need. Each costs a compile, so tests share these.
SHARED_LAYERS = [
    Layer(Form(activation, layout, order, dtype), HIDDEN, UNITS, bias)
    for activation, layout, order, dtype, bias in [
        ("silu", "separate", "out_in", torch.float32, False),
        ("silu", "separate", "out_in", torch.bfloat16, False),
        ("silu", "separate", "out_in", torch.float16, False),
        ("gelu_tanh", "separate", "out_in", torch.float32, False),
        ("silu", "stacked", "out_in", torch.float32, False),
        ("gelu_tanh", "ungated", "in_out", torch.float32, True),
        ("gelu_tanh", "ungated", "out_in", torch.float32, True),
        (CLAMPED, "separate", "out_in", torch.float32, False),
    ]
] + [
    Layer(Form(activation, layout, order, dtype, fp8=True), HIDDEN, UNITS, bias)
    for activation, layout, order, dtype, bias in [
        ("silu", "separate", "out_in", torch.bfloat16, False),
        ("silu", "separate", "out_in", torch.float16, False),
        ("gelu_tanh", "ungated", "in_out", torch.bfloat16, True),
    ]
]

_FP32, _BF16 = (Form("silu", "separate", "out_in", one) for one in (torch.float32, torch.bfloat16))
ADAPTED_LAYERS = [
    Layer(form, HIDDEN, UNITS, form.layout == "ungated")
    for form in [
        _BF16._replace(ranks=(4, 4, 4), fp32_factors=True),
        _BF16._replace(ranks=(4, 4, 4), fp32_factors=True, fp8=True),
        _BF16._replace(ranks=(4, 4, 4), fp32_factors=True, nf4_units=UNITS),
        _BF16._replace(ranks=(4, 4, 4)),
        _FP32._replace(ranks=(4, 4, 4)),
        _FP32._replace(ranks=(4, 0, 17)),
        _FP32._replace(ranks=(4, 4, 4), nf4_units=UNITS),
        _FP32._replace(nf4_units=UNITS),
        _FP32._replace(ranks=(4, 4), layout="stacked"),
        Form("gelu_tanh", "ungated", "in_out", torch.float32, ranks=(4, 4)),
    ]
] + [
    Layer(Form("relu", "ungated", "out_in", dtype, nf4_units=200), 200, 200, False)
    for dtype in (torch.float32, torch.bfloat16)
]

COUNT, TOP_K, WIDTH = 6, 2, 32  # of routed experts
GPT_OSS = (
    "function(gate, up) local v1 = min(gate, 0.5); "
    "return (min(max(up, -0.5), 0.5) + 1) * (v1 * sigmoid(v1 * 1.702)) end"
)
ROUTED_LAYERS = [
    Layer(Form(activation, layout, order, dtype, routed=True), HIDDEN, WIDTH, bias, (COUNT, TOP_K))
    for activation, layout, order, dtype, bias in [
        ("silu", "stacked", "out_in", torch.float32, False),
        ("silu", "stacked", "out_in", torch.bfloat16, False),
        (GPT_OSS, "interleaved", "in_out", torch.float32, True),
        (GPT_OSS, "interleaved", "in_out", torch.bfloat16, True),
        ("relu2", "ungated", "out_in", torch.float32, False),
    ]
] + [Layer(Form("relu2", "ungated", "out_in", torch.float32), HIDDEN, UNITS, False)]
SHARED_LAYERS += ADAPTED_LAYERS + ROUTED_LAYERS


def has_fp8():
    return DEVICE == "cpu" or torch.cuda.get_device_capability() == (9, 0)


def share_the_card(rank):
    """NCCL accepts several ranks on one card if each claims a host of its own."""
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(0)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(HIDDEN, UNITS, bias=False)
        self.up = nn.Linear(HIDDEN, UNITS, bias=False)
        self.down = nn.Linear(UNITS, HIDDEN, bias=False)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def with_lora(model, targets=("gate", "up", "down"), **options):
    """In place. B starts away from zero, or A would have no gradient."""
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False, **options)
    return inject_adapter_in_model(config, model)


def with_tiled_lora(model, **options):
    """An adapter with a bias has no kernels, and so takes the generic path."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`lora_bias=True`")
        return with_lora(model, lora_bias=True, **options)


def block_for(path):
    """An MLP that takes that path. "lora" is the generated one, with adapters."""
    adapt = {"generic": with_tiled_lora, "lora": with_lora}.get(path)
    return adapt(Gated()) if adapt else Gated()


def twins(model, **options):
    """The model patched, an unpatched copy, and the report."""
    model.to(DEVICE)
    plain = copy.deepcopy(model)
    return model, plain, tilemlp.patch(model, **options)


def tokens(*shape, dtype=torch.float32):
    return torch.randn(*shape, HIDDEN).to(DEVICE, dtype)


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def step(model, x, forward=None, wants_dx=True):
    """y and every gradient, for a dy that differs in every row and is the same at every call."""
    x = x.detach().requires_grad_(wants_dx)
    y = (model if forward is None else forward)(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    y.backward(dy.to(y))
    return {"y": y.detach(), **({"dx": x.grad} if wants_dx else {}), **gradients(model)}


def error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_same(actual, expected, limit=1e-5):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (tensor.shape, tensor.dtype), name
    errors = {name: error(actual[name], tensor) for name, tensor in expected.items()}
    assert all(value <= limit for value in errors.values()), errors


def assert_as_exact(actual, untiled, exact):
    """For 16-bit results: the untiled layer's types, and about its error."""
    assert actual.keys() == untiled.keys()
    for name, tensor in untiled.items():
        assert actual[name].dtype == tensor.dtype, name
        ours, theirs = error(actual[name], exact[name]), error(tensor, exact[name])
        assert ours <= 1.5 * theirs, f"{name}: {ours:.2e}, untiled {theirs:.2e}"


def assert_in_fp8(actual, exact):
    """Within FP8's limit, and too coarse to have come from 16 bits."""
    assert actual.keys() == exact.keys()
    errors = {name: error(actual[name], tensor) for name, tensor in exact.items()}
    assert all(0.015 < value <= 0.12 for value in errors.values()), errors


def paths_taken(report):
    return {path for calls in report.calls.values() for path, count in calls.items() if count}
