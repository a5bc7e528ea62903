"""Routed experts on the generated path. The routing is two more inputs of the same node."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilemlp._paths import autograd, generated
from tilemlp._paths.constants import NONE
from tilemlp._paths.layer import Form
from tilemlp._policy import Policy, Size, read_policy
from tilemlp._tracing.tracer import PACKED_LAYOUTS

MAX_EXPERTS, MAX_TOP_K = 1024, 32  # a spec's limits

_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def count_obstacle(count: int) -> str | None:
    if count > MAX_EXPERTS:
        return f"there are {count} experts, and the kernels take at most {MAX_EXPERTS}"
    return None


def routing_obstacle(x: Tensor, index: Tensor, weights: Tensor) -> str | None:
    for name, tensor in (("index", index), ("weights", weights)):
        if not generated.is_plain(tensor):
            return f"{name} is a {type(tensor).__name__}, and not a plain dense tensor"
        if tensor.device != x.device:
            return f"{name} is on {tensor.device}, but x on {x.device}"
    if index.dtype not in _INDEX_TYPES or not weights.is_floating_point():
        return (
            f"index must hold integers and weights real numbers, but they are {index.dtype} and "
            f"{weights.dtype}"
        )
    if index.dim() == 0 or index.shape != weights.shape or index.shape[:-1] != x.shape[:-1]:
        return (
            f"index and weights need a row for each token of x, but their shapes are "
            f"{tuple(index.shape)}, {tuple(weights.shape)} and {tuple(x.shape)}"
        )
    if not 1 <= index.shape[-1] <= MAX_TOP_K:
        return f"a token goes to {index.shape[-1]} experts, and the kernels take 1 to {MAX_TOP_K}"
    return None


def run(
    inputs: Sequence[Tensor],
    index: Tensor,
    weights: Tensor,
    form: tuple[str, str, str],
    policy: Policy,
    compiled_calls: Tensor | None = None,
) -> Tensor:
    """`inputs` is x, then the parameters. `form` is the activation, layout and weight order."""
    if index.dtype == torch.int64:  # narrowing must not bring an index into range
        index = index.clamp(-1, MAX_EXPERTS)
    dtype = autograd.autocast_type(inputs[0]) or inputs[0].dtype
    everything = [*inputs, weights.float(), index.int()]
    whole = Form(*form, dtype, routed=True)
    return generated.run_form(everything, whole, policy, compiled_calls, NONE)


def _layout(given: Sequence[str], layout: str | None) -> str:
    """From the names of the projections that were given."""
    if given == ["gate_up"]:
        if layout not in (None, *PACKED_LAYOUTS):
            raise ValueError(f'tilemlp: layout is "stacked" or "interleaved", not {layout!r}')
        return layout or "stacked"
    if given not in (["gate", "up"], ["up"]):
        found = " and ".join(given) or "none"
        raise ValueError(f"tilemlp: give gate_up, or gate and up, or up alone, not {found}")
    if layout is not None:
        raise ValueError("tilemlp: there is a layout but no gate_up")
    return "separate" if "gate" in given else "ungated"


def experts(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    *,
    down: Tensor,
    gate_up: Tensor | None = None,
    gate: Tensor | None = None,
    up: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
    layout: str | None = None,
    weight_order: str = "out_in",
    budget: Size | None = None,
    rows: int | None = None,
    count: int | None = None,
    keep: Size | None = None,
) -> Tensor:
    """For each token, the sum over k of `weights[k] * MLP(x)`, by expert `index[k]`.

    `x` is `[..., hidden]`, and `index` and `weights` are `[..., top_k]`. An index that is out of
    range adds nothing. Every weight is `[experts, out, in]`, or `[experts, in, out]` with
    `weight_order="in_out"`, and every bias is `[experts, out]`. Give `gate_up`, or `gate` and `up`,
    or `up` alone. In `gate_up` the gate is the first half, or with `layout="interleaved"` every
    other output. The other options are those of `mlp`.
    """
    policy = read_policy(budget, rows, count, keep)
    if weight_order not in ("out_in", "in_out"):
        raise ValueError(f'tilemlp: weight_order is "out_in" or "in_out", not {weight_order!r}')
    names, matrices, biases = [], [], []
    for name, matrix, bias in (
        ("gate_up", gate_up, gate_up_bias),
        ("gate", gate, gate_bias),
        ("up", up, up_bias),
        ("down", down, down_bias),
    ):
        if matrix is not None:
            names.append(name)
            matrices.append(matrix)
            biases.append(bias)
        elif bias is not None or name == "down":
            raise ValueError(f"tilemlp: {name}{'' if bias is None else ' has a bias, but'} is None")
    form = activation, _layout(names[:-1], layout), weight_order
    inputs = [x, *generated.with_biases(matrices, biases, weight_order)]
    if problem := generated.obstacle(inputs, policy):
        raise TypeError(f"tilemlp.experts: {problem}")
    stacked = down.shape[0] if down.dim() == 3 else 0
    if problem := routing_obstacle(x, index, weights) or count_obstacle(stacked):
        raise ValueError(f"tilemlp.experts: {problem}")
    if not torch.compiler.is_compiling() and autograd.is_transformed():
        raise RuntimeError(f"tilemlp.experts: {autograd.TRANSFORMED}")
    return run(inputs, index, weights, form, policy)
