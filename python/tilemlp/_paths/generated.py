"""The generated path: a bundle under autograd, and under torch.compile."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tilemlp import _capi as capi
from tilemlp import _sharding
from tilemlp._paths import autograd, operators
from tilemlp._paths.constants import NONE, Constants
from tilemlp._paths.kernels import FP8_GRAIN, Kernels, kernels_for
from tilemlp._paths.layer import DTYPES, PLAIN_TYPES, WEIGHTS, Form
from tilemlp._policy import Policy, Size, read_policy


@dataclass(slots=True)
class _Step:
    """What is saved is x, the parameters and, with `keep`, a buffer for G and U.

    That buffer is packed while it is still empty, so what backward unpacks may never have been
    filled: a replay may have stopped early, or a hook may have copied it. Forward therefore marks
    the very memory that it fills, and without the mark backward recomputes.
    """

    kernels: Kernels
    policy: Policy
    plan: capi.Plan
    constants: Constants

    def forward(self, saved: list[Tensor]) -> Tensor:
        kept = saved.pop() if self.plan.info.saved_bytes else None
        y = self.kernels.forward(self.plan, saved, kept, self.constants)
        if kept is not None:
            vars(kept.untyped_storage())["filled"] = True
        return y

    def backward(self, dy: Tensor, saved: list[Tensor], wanted: Sequence[bool]) -> autograd.Grads:
        kept = saved.pop() if self.plan.info.saved_bytes else None
        if kept is not None and "filled" not in vars(kept.untyped_storage()):
            kept = None
        wanted = wanted[: len(saved)]
        return self.kernels.backward(self.policy, dy, saved, wanted, kept, self.constants)


def is_plain(tensor: Tensor) -> bool:
    """Not quantised, sharded or otherwise more than the memory that it points to."""
    return type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided


@functools.cache
def _find_device_obstacle(device: torch.device, fp8: bool) -> str | None:
    is_cuda = device.type == "cuda" and not torch.version.hip
    card = torch.cuda.get_device_capability(device) if is_cuda else None
    if device.type != "cpu" and (card is None or card < (8, 0)):
        return f"there are no kernels for {device}, only for CPUs and CUDA cards from sm_80"
    if fp8 and card and card != (9, 0):
        return f"FP8 needs a Hopper card (sm_90), but {device} is sm_{card[0]}{card[1]}"
    return None


@torch.compiler.assume_constant_result
def _device_obstacle(device: torch.device, fp8: bool = False) -> str | None:
    return _find_device_obstacle(device, fp8)


def fp8_size_obstacle(sizes: Sequence[int]) -> str | None:
    for size in sizes:
        if size % FP8_GRAIN:
            return f"FP8 needs sizes that are multiples of {FP8_GRAIN}, but one is {size}"
    return None


def _fp8_obstacle(x: Tensor, dtype: torch.dtype, sizes: Sequence[int]) -> str | None:
    if dtype == torch.float32:
        return "FP8 needs bf16 or fp16 around it, but x is fp32: cast the model, or use autocast"
    return fp8_size_obstacle(sizes) or _device_obstacle(x.device, fp8=True)


def obstacle(inputs: Sequence[Tensor], policy: Policy, form: Form | None = None) -> str | None:
    """Why no bundle can take these tensors: x, the weights and any biases.

    NF4 weights need their `form`. Such layers cast x and the biases to the type of their choice.
    """
    x, codes = inputs[0], len(WEIGHTS[form.layout]) if form and form.nf4_units else 0
    if problem := _device_obstacle(x.device):
        return problem
    for tensor in inputs[1 : 1 + codes]:
        if _sharding.is_distributed(tensor):
            return "a 4-bit weight is sharded"
    for tensor in [x, *inputs[1 + codes :]]:
        if not is_plain(tensor):
            if not isinstance(tensor, Tensor):
                return f"it was given a {type(tensor).__name__} in place of a tensor"
            return f"a tensor is a {type(tensor).__name__} with layout {tensor.layout}"
        if tensor.dtype not in DTYPES:
            return f"there are no kernels for {tensor.dtype}"
        if tensor.dtype != x.dtype and not codes and autograd.autocast_type(x) is None:
            return f"x is {x.dtype} and a weight is {tensor.dtype}, without autocast"
    if form and form.dtype not in DTYPES:
        return f"there are no kernels for {form.dtype}"
    if not policy.fp8:
        return None
    if form and codes:
        return _fp8_obstacle(x, form.dtype, [x.shape[-1], form.nf4_units])
    sizes = [size for param in inputs[1:] for size in param.shape]
    return _fp8_obstacle(x, autograd.autocast_type(x) or x.dtype, sizes)


def stored_obstacle(params: Iterable[Tensor]) -> str | None:
    """As far as can be told before a call, when shards are not gathered."""
    for param in params:
        if param.dtype not in DTYPES:
            return f"there are no kernels for {param.dtype}"
        marks = ("_is_flat_param", "fsdp_pre_all_gather")  # FSDP1's, and `quantize_gather`'s
        is_shard = _sharding.is_distributed(param) or any(hasattr(param, mark) for mark in marks)
        if not is_shard and not is_plain(param):
            return f"a weight is a {type(param).__name__}"
    return None


def with_biases(
    weights: Sequence[Tensor], biases: Sequence[Tensor | None], weight_order: str
) -> list[Tensor]:
    """A bundle has all its biases or none, so zeros stand in for any that are missing."""
    if all(bias is None for bias in biases):
        return list(weights)
    out_axis = -2 if weight_order == "out_in" else -1
    return list(weights) + [
        weight.new_zeros(weight.shape[:-2] + weight.shape[out_axis:][:1]) if bias is None else bias
        for weight, bias in zip(weights, biases, strict=True)
    ]


def run(
    inputs: list[Tensor],
    activation: str,
    layout: str,
    weight_order: str,
    policy: Policy,
    compiled_calls: Tensor | None = None,
) -> Tensor:
    """`inputs` is x, the weights from first to last, and their biases if any."""
    dtype = autograd.autocast_type(inputs[0]) or inputs[0].dtype
    form = Form(activation, layout, weight_order, dtype, policy.fp8)
    return run_form(inputs, form, policy, compiled_calls, NONE)


def run_form(
    inputs: list[Tensor],
    form: Form,
    policy: Policy,
    compiled_calls: Tensor | None,
    constants: Constants,
) -> Tensor:
    """`inputs` is x, the parameters in the order of `Layer.shapes`, and any routing."""
    if torch.compiler.is_compiling():
        return operators.run(inputs, form, policy, compiled_calls, constants)

    kernels = kernels_for(form, inputs)
    wanted = autograd.wanted_grads(inputs)
    plan = kernels.plan_for(policy, inputs, wanted)
    with autograd.outside_selective_checkpoint():
        if not any(wanted):
            return kernels.forward(plan, inputs, None, constants)
        kept = [kernels.allocate(plan.info.saved_bytes)] if plan.info.saved_bytes else []
        return autograd.record(_Step(kernels, policy, plan, constants), inputs + kept)


def mlp(
    x: Tensor,
    *,
    up: Tensor,
    down: Tensor,
    gate: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    activation: str = "silu",
    budget: Size | None = None,
    rows: int | None = None,
    count: int | None = None,
    keep: Size | None = None,
    compute: str | None = None,
) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` without a gate.

    The weights are `[out, in]`, as in `nn.Linear`. `activation` is a built-in's name, or a formula
    as a spec would write it: `"function(gate, up) return silu(min(gate, 7)) * up end"`. The other
    options are those of `patch`.
    """
    policy = read_policy(budget, rows, count, keep, compute)
    if gate is None and gate_bias is not None:
        raise ValueError("tilemlp: there is a gate_bias but no gate")
    weights = [up, down] if gate is None else [gate, up, down]
    biases = [gate_bias, up_bias, down_bias][-len(weights) :]
    inputs = [x, *with_biases(weights, biases, "out_in")]
    if problem := obstacle(inputs, policy):
        raise TypeError(f"tilemlp.mlp: {problem}")
    if not torch.compiler.is_compiling() and autograd.is_transformed():
        raise RuntimeError(f"tilemlp.mlp: {autograd.TRANSFORMED}; tilemlp.MLP can, untiled")
    return run(inputs, activation, "ungated" if gate is None else "separate", "out_in", policy)
