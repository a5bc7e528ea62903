"""Pointwise PyTorch code becomes the formula that it computes, or is refused with the reason."""

import math

import pytest
import torch
from lupa.lua54 import LuaRuntime
from tilemlp._tracing.activation import trace_activation
from tilemlp._tracing.expression import Untraceable
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.host

# The formula language on plain numbers, to read the printed text with.
LANGUAGE = """
min, max, exp, log, sqrt, abs = math.min, math.max, math.exp, math.log, math.sqrt, math.abs
function relu(x) return max(x, 0) end
function sigmoid(x) return 1 / (1 + exp(-x)) end
function softplus(x) return log(1 + exp(x)) end
function silu(x) return x * sigmoid(x) end
function mish(x) return x * tanh(softplus(x)) end
function gelu(x) return x * (1 + erf(x / sqrt(2))) / 2 end
"""


def in_place(gate, up):
    gate = gate.clone()
    gate.clamp_(max=2).mul_(0.5)
    up += 1
    return functional.silu(gate, inplace=True) * up


PAIRS = {
    "clamps": lambda g, u: functional.silu(g.clamp(max=2)) * u.clamp(-1.5, 1.5),
    "multiplier": lambda g, u: functional.gelu(0.9 * g) * u / 3,
    "soft caps": lambda g, u: 4 * torch.tanh(g / 4) * torch.sigmoid(g) * (5 * torch.tanh(u / 5)),
    "through fp32": lambda g, u: (functional.mish(g.float()) * (1 - u.float())).to(g.dtype),
    "in place": in_place,
    "of both": lambda g, u: torch.maximum(g, u) - torch.minimum(g, -u) - (g - u) / (2 + u**2),
    "powers": lambda g, u: (-2 * g) ** 3 * (u * u + 1) ** -0.5 + 0.5 ** g.abs(),
    "lerp": lambda g, u: torch.lerp(g, u, 0.25).addcmul(g, u, value=-2),
    "only up": lambda g, u: functional.softplus(u, beta=2),
}

SINGLES = {
    "leaky relu": nn.LeakyReLU(0.2),
    "elu": nn.ELU(0.7),
    "selu": nn.SELU(),
    "celu": nn.CELU(2.0),
    "clamps at 0": lambda x: x.clamp(min=0) + 3 * x.clamp(max=0),
    "relu6": nn.ReLU6(),
    "hardtanh": nn.Hardtanh(-2, 3),
    "hardswish": nn.Hardswish(),
    "hardsigmoid": nn.Hardsigmoid(),
    "softshrink": nn.Softshrink(),
    "softsign": nn.Softsign(),
    "tanhshrink": nn.Tanhshrink(),
    "log sigmoid": nn.LogSigmoid(),
    "threshold": nn.Threshold(1.0, 1.0),
    "identity": nn.Identity(),
    "exp": torch.exp,
    "star relu": lambda x: 0.8944 * torch.relu(x) ** 2 - 0.4472,
    "where above": lambda x: torch.where(x > 0, x * x + 0.5 * x, torch.tanh(x)),
    "where from": lambda x: torch.where(x >= 1, 2 * x - 1, x),
    "where below": lambda x: torch.where(x < 0, 0.1 * x, x),
    "mask": lambda x: 2 * x * (x > 0).to(x.dtype),
    "made constants": lambda x: torch.max(x, torch.zeros_like(x)) * torch.tensor(4.0).sqrt(),
    "no bound": lambda x: torch.tanh(x.clamp(-math.inf, math.inf)),
}


def assert_text_computes(text, fn, count):
    lua = LuaRuntime()
    lua.globals().tanh, lua.globals().erf = math.tanh, math.erf
    formula = lua.execute(f"{LANGUAGE} return {text}")
    inputs = 3 * torch.randn(count, 200, dtype=torch.float64)
    actual = torch.tensor([formula(*point) for point in inputs.T.tolist()], dtype=torch.float64)
    torch.testing.assert_close(actual, fn(*inputs.clone()), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", PAIRS)
def test_a_function_of_gate_and_up(name):
    found = trace_activation(PAIRS[name], 24, "pair")
    assert found.layout == "separate"
    assert_text_computes(found.text, PAIRS[name], 2)


@pytest.mark.parametrize("name", SINGLES)
def test_a_function_of_one_tensor(name):
    found = trace_activation(SINGLES[name], 24, "one")
    assert found.layout == "ungated"
    assert_text_computes(found.text, SINGLES[name], 1)


def clamp_then_split(both):
    gate, up = both.clamp(max=7).view(len(both), 2, -1).unbind(1)
    return gate * up


@pytest.mark.parametrize(
    ("fn", "layout", "text"),
    [
        (lambda x: functional.silu(x[:, :1]) * x[:, 1:], "stacked", "silu"),
        (functional.glu, "stacked", "function(gate, up) return gate * sigmoid(up) end"),
        (clamp_then_split, "stacked", "function(gate, up) return min(gate, 7) * min(up, 7) end"),
        (
            lambda x: x[:, ::2] * functional.gelu(x[:, 1::2]),
            "interleaved",
            "function(first, last) return gelu(last) * first end",
        ),
    ],
)
def test_a_packed_tensor_shows_its_layout(fn, layout, text):
    found = trace_activation(fn, 1 if text == "silu" else 24, "packed")
    assert (found.layout, found.text) == (layout, text)


def test_the_gate_of_real_experts():
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

    with torch.device("meta"):
        experts = GptOssExperts(GptOssConfig())
    found = trace_activation(experts._apply_gate, 2880, "packed")
    assert found.layout == "interleaved"

    def from_the_model_card(gate, up):
        gate = gate.clamp(max=7)
        return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)

    assert_text_computes(found.text, from_the_model_card, 2)


def test_a_bound_that_no_probe_reaches_is_kept():
    found = trace_activation(lambda x: functional.silu(x).clamp(max=1e30), 24, "one")
    assert found.text == "function(up) return min(silu(up), 1e+30) end"


def many_operations(x):
    for _ in range(70):
        x = torch.tanh(x) + x
    return x


OUTSIDE = torch.ones(())

REFUSED = {
    "unknown operator": ("calls sin", torch.sin),
    "a sum": ("calls mean", lambda x: x - x.mean(-1, keepdim=True)),
    "reordered": ("calls flip", lambda x: x * x.flip(-1)),
    "one column": ("not one of its inputs", lambda x: x * x[:, :1]),
    "a tensor from outside": ("not one of its inputs", lambda x: x * OUTSIDE),
    "a slope for each unit": ("differently", lambda x: x * torch.linspace(1, 2, 24)),
    "a jump": ("values or gradients", lambda x: torch.where(x > 1, x, 0)),
    "detached": ("values or gradients", lambda x: x * torch.sigmoid(x).detach()),
    "rounded": ("values or gradients", lambda x: x.bfloat16().to(x.dtype)),
    "a branch": ("calls max", lambda x: x if x.max() > 0 else -x),
    "noise": ("random", lambda x: x + torch.rand(x.shape)),
    "fp16 alone": ("torch.float16", lambda x: x.clamp(max=6e4) if x.dtype == torch.half else x),
    "a huge constant": ("fp32", lambda x: x + 1e-300 * (x + 1e300)),
    "too long": ("128", many_operations),
    "raises": ("ZeroDivisionError", lambda x: 1 / 0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_formula_states_is_refused(name):
    reason, fn = REFUSED[name]
    state = torch.get_rng_state()
    with pytest.raises(Untraceable, match=reason):
        trace_activation(fn, 24, "one")
    assert torch.get_rng_state().equal(state)
