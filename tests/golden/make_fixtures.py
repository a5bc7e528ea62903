"""Writes fixtures/NAME.txt for every spec in tests/specs, from PyTorch. Run `make fixtures`.

A fixture is a line `tokens N`, a line `seed N`, and a line for each result: its name, the relative
L2 error of PyTorch's untiled layer in the spec's type, and the sketches of its float64 value. Seed
0 says that the inputs are in NAME.bin, one after another, instead of being drawn.
"""

import math
from pathlib import Path

import lupa
import numpy as np
import torch
import torch.nn.functional as F
from adapters import FACTORS, WEIGHTS, adapt, draw_nf4, read_ranks
from streams import random_bits, random_values

HERE = Path(__file__).parent
TOKENS, SEED = 512, 20
SKETCHES, SKETCH_SEED = 4, 99
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

# In the order of their random streams in tests/support/problem.c.
PARAMS = ["gate", "up", "gate_up", "down", "gate_bias", "up_bias", "gate_up_bias", "down_bias"]
INPUTS = [*PARAMS, "x", "dy"]

BUILT_IN = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda g: F.gelu(g, approximate="tanh"),
    "quick_gelu": lambda g: g * torch.sigmoid(1.702 * g),
    "relu": F.relu,
    "relu2": lambda g: F.relu(g).square(),
}


def clamped(gate, up):
    g, u = gate.clamp(max=3), up.clamp(-3, 3)
    return (u + 1) * g * torch.sigmoid(1.702 * g)


def smooth(gate, up):
    bump = torch.log(1 + torch.exp(-gate * gate))
    return gate.tanh() * up + torch.erf(up / 2) * bump + gate.sigmoid() / (2 + up * up)


CUSTOM = {
    "clamped_bf16": clamped,
    "clamped_fp8": clamped,
    "experts_clamped_bf16": clamped,
    "odd_fp32": smooth,
    "tied_down_fp16": smooth,
}


def read_spec(path):
    defaults = {"gated": True, "bias": False, "dtype": "bf16", "layout": "separate"}
    spec = defaults | dict(lupa.LuaRuntime().execute(path.read_text()))
    spec["ties"] = dict(spec.get("ties", {}))
    spec["experts"] = dict(spec.get("experts", {}))
    spec["ranks"] = read_ranks(spec)
    spec["in_out"] = spec.get("weight_order") == "in_out"
    return spec


def draw_inputs(spec):
    hidden, units = spec["hidden"], spec["intermediate"]
    linears = {"gate_up": (2 * units, hidden)}
    if spec["layout"] == "separate":
        linears = dict.fromkeys(["gate", "up"] if spec["gated"] else ["up"], (units, hidden))
    linears["down"] = (hidden, units)

    shapes_and_scales = {"x": ((TOKENS, hidden), 1), "dy": ((TOKENS, hidden), 1)}
    for name, shape in linears.items():
        if name not in spec["ties"]:
            stored = shape[::-1] if spec["in_out"] else shape
            shapes_and_scales[name] = (stored, 1 / math.sqrt(shape[1]))
        if spec["bias"] and (name == "down" or name not in spec["ties"]):
            shapes_and_scales[f"{name}_bias"] = (shape[:1], 0.25)

    inputs = {}
    for name, (shape, scale) in shapes_and_scales.items():
        if spec["experts"] and name in PARAMS:
            shape = (spec["experts"]["count"], *shape)
        values = random_values(SEED * len(INPUTS) + INPUTS.index(name), math.prod(shape)) * scale
        inputs[name] = torch.from_numpy(values).float().to(DTYPES[spec["dtype"]]).reshape(shape)
        if spec.get("weights") == "nf4" and name in WEIGHTS:
            index, dtype = WEIGHTS.index(name), inputs[name].dtype
            inputs[name] = draw_nf4(shape, scale, index % 2 == 0, SEED * len(INPUTS) + index, dtype)
    return inputs | draw_factors(spec)


def draw_factors(spec):
    hidden, units = spec["hidden"], spec["intermediate"]
    factors = {}
    for weight, rank in spec["ranks"].items():
        out, into = {"gate_up": (2 * units, hidden), "down": (hidden, units)}.get(
            weight, (units, hidden)
        )
        dtype = DTYPES[spec["adapter"]["dtype"] or spec["dtype"]]
        for name, shape, size in (
            (f"{weight}_a", (rank, into), 1),
            (f"{weight}_b", (out, rank), 0.5),
        ):
            stream = 2**24 + SEED * len(INPUTS) + FACTORS.index(name)
            values = random_values(stream, math.prod(shape)) * (size / math.sqrt(shape[1]))
            factors[name] = torch.from_numpy(values).float().to(dtype).reshape(shape)
    return factors


def draw_routing(spec):
    """The uneven kind of tests/support/routing.c, with -1 for every index out of range."""
    count, top_k = spec["experts"]["count"], spec["experts"]["top_k"]
    bits = random_bits(SEED + 5000, TOKENS * top_k)
    one, other = ((bits >> np.uint64(n)).astype(np.int64) % 65536 % count for n in (16, 48))
    indices = np.where(bits % np.uint64(16) == 0, -1, np.minimum(one, other))
    weights = (1 + random_values(SEED + 6000, TOKENS * top_k) / 2) / top_k
    return torch.from_numpy(indices).view(-1, top_k), torch.tensor(weights).float().view(-1, top_k)


def linear(spec, tensors, name, x):
    if name == "down" and "down" in spec["ties"]:
        weight = tensors["up"].T
    else:
        name = spec["ties"].get(name, name)
        weight = tensors[name]
    result = F.linear(x, weight.T if spec["in_out"] else weight, tensors.get(f"{name}_bias"))
    return adapt(spec, tensors, name, x, result, SEED)


def project(spec, tensors):
    """Gate and up. An ungated layer's one projection takes the gate's place."""
    x = tensors["x"]
    if not spec["gated"]:
        return linear(spec, tensors, "up", x), None
    if spec["layout"] == "separate":
        return linear(spec, tensors, "gate", x), linear(spec, tensors, "up", x)
    both = linear(spec, tensors, "gate_up", x)
    gate, up = both.chunk(2, 1) if spec["layout"] == "stacked" else (both[:, ::2], both[:, 1::2])
    return adapt(spec, tensors, "gate", x, gate, SEED), adapt(spec, tensors, "up", x, up, SEED)


def layer(spec, tensors):
    gate, up = project(spec, tensors)
    if spec["name"] in CUSTOM:
        value = CUSTOM[spec["name"]](gate, up)
    else:
        value = BUILT_IN[spec["activation"]](gate)
        value = value if up is None else value * up
    return linear(spec, tensors, "down", value) * spec.get("output_scale", 1)


def experts_inputs(spec, tensors, indices):
    """For each expert: its choices, and the tensors of a dense layer on their tokens."""
    params = {name: tensors[name].unbind() for name in PARAMS if name in tensors}
    rows = {name: tensors[name].repeat_interleave(indices.shape[1], 0) for name in ("x", "dy")}
    for expert in range(spec["experts"]["count"]):
        choices = (indices.flatten() == expert).nonzero()[:, 0]
        own = {name: parts[expert] for name, parts in params.items()}
        yield choices, own | {name: tensor[choices] for name, tensor in rows.items()}


def routed_layer(spec, tensors, indices):
    """As accurate as PyTorch gets: a token's rows are weighted and added up in fp32."""
    parts = [(at, layer(spec, own)) for at, own in experts_inputs(spec, tensors, indices)]
    choices, answers = (torch.cat(pieces) for pieces in zip(*parts, strict=True))
    rows = answers.new_zeros(indices.numel(), spec["hidden"]).index_copy(0, choices, answers)
    weighted = rows.view(*indices.shape, -1) * tensors["routing"][..., None]
    return weighted.sum(dim=1).to(rows.dtype)


def leave_out_kinks(spec, inputs):
    """Zeroes dy in the rows that near_kink() of tests/support/variant.c picks."""
    gate, up = project(spec, {name: tensor.double() for name, tensor in inputs.items()})
    if spec["activation"] == "relu":
        inputs["dy"][(gate.abs() < 1e-5).any(dim=1)] = 0
    elif CUSTOM.get(spec["name"]) is clamped:
        margin = 3 * torch.finfo(inputs["x"].dtype).eps / 2
        near = ((gate - 3).abs() < margin) | ((up.abs() - 3).abs() < margin)
        inputs["dy"][near.any(dim=1)] = 0


def autograd(forward, inputs, dtype):
    leaves = {name: tensor.to(dtype).clone().requires_grad_() for name, tensor in inputs.items()}
    if dtype != torch.float64:  # a routing and the factors may have a type of their own
        leaves = {name: tensor.clone().requires_grad_() for name, tensor in inputs.items()}
    y = forward(leaves)
    y.backward(leaves["dy"].detach())
    grads = {name: leaves[name].grad for name in PARAMS + FACTORS if name in leaves}
    routing = {"routing_grad": leaves["routing"].grad} if "routing" in leaves else {}
    return grads | {"dx": leaves["x"].grad, "y": y.detach()} | routing


def sketches(tensor):
    values = tensor.flatten().numpy()
    bits = random_bits(SKETCH_SEED, values.size)
    signs = (((bits >> np.uint64(k)) & np.uint64(1)) * 2.0 - 1 for k in range(SKETCHES))
    return [values @ sign for sign in signs]


def write_fixture(path, forward, inputs, seed):
    exact = autograd(forward, inputs, torch.float64)
    untiled = autograd(forward, inputs, inputs["x"].dtype)
    lines = [f"tokens {len(inputs['x'])}", f"seed {seed}"]
    for name, result in exact.items():
        error = (untiled[name].double() - result).norm() / result.norm()
        lines.append(" ".join([name, f"{error:.4e}", *(f"{s:.13e}" for s in sketches(result))]))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


def make_fixture(spec):
    inputs = draw_inputs(spec)
    path = HERE / "fixtures" / f"{spec['name']}.txt"
    if not spec["experts"]:
        leave_out_kinks(spec, inputs)
        write_fixture(path, lambda tensors: layer(spec, tensors), inputs, SEED)
        return
    indices, inputs["routing"] = draw_routing(spec)
    for choices, own in experts_inputs(spec, inputs, indices):
        leave_out_kinks(spec, own)
        inputs["dy"][choices[~own["dy"].any(dim=1)] // indices.shape[1]] = 0
    write_fixture(path, lambda tensors: routed_layer(spec, tensors, indices), inputs, SEED)


if __name__ == "__main__":
    for spec_path in sorted((HERE.parent / "specs").glob("*.lua")):
        if "huge" not in spec_path.name:
            make_fixture(read_spec(spec_path))
