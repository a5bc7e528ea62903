"""Tensor parallelism: each rank runs the generated path on its slice of the intermediate units.

PyTorch's `parallelize_module` puts hooks on each linear layer, and transformers wraps its forward.
We read the layouts from those, and do what they would have done once, around the whole MLP.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilemlp import _sharding
from tilemlp._paths import generated

_TORCH_HOOKS = "torch.distributed.tensor._api"
_TORCH_STYLES = "torch.distributed.tensor.parallel.style"
_TRANSFORMERS_STYLES = "transformers.distributed.tensor_parallel"

UNKNOWN = "its layers are tensor-parallel, but not as column-wise projections and a row-wise down"


class _Style(NamedTuple):
    name: str
    takes: Any  # a placement
    gives: Any
    gives_local: bool


class Split(NamedTuple):
    """How a tensor-parallel MLP takes its input and gives its result."""

    takes: Any  # the placement of an input that is a plain tensor
    gives: Any
    gives_local: bool


def is_style(function: object) -> bool:
    """Whether this hook or forward comes from a tensor-parallel plan."""
    return getattr(function, "__module__", None) in (_TORCH_HOOKS, _TRANSFORMERS_STYLES)


def _enclosed(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _torch_style(before: Any, after: Any) -> _Style | None:
    prepare, finish = _enclosed(before).get("input_fn"), _enclosed(after).get("output_fn")
    if not isinstance(prepare, functools.partial) or not isinstance(finish, functools.partial):
        return None
    name = prepare.func.__qualname__.partition(".")[0]
    for step in (prepare.func, finish.func):
        if step.__module__ != _TORCH_STYLES or not step.__qualname__.startswith(f"{name}."):
            return None
    return _Style(name, prepare.args[0][0], finish.args[0][0], finish.args[1])


def _transformers_style(layer: nn.Module, forward: Any) -> _Style | None:
    from torch.distributed.tensor import Replicate, Shard

    enclosed = _enclosed(forward)
    style: Any = enclosed.get("self")
    inner = getattr(enclosed.get("original_forward"), "__func__", None)
    if type(style).__module__ != _TRANSFORMERS_STYLES or inner is not type(layer).forward:
        return None
    name = type(style).__name__
    if name == "PackedColwiseParallel" and style.split_factor == 2:
        return _Style("ColwiseParallel", Replicate(), Shard(-1), style.use_local_output)
    if name in ("ColwiseParallel", "RowwiseParallel"):
        return _Style(name, style.input_layouts, style.output_layouts, style.use_local_output)
    return None


def _parts_of_style(layer: nn.Module) -> list[list[Any]]:
    """Its hooks before, its hooks after, and its forward."""
    found = layer._forward_pre_hooks.values(), layer._forward_hooks.values()
    return [list(filter(is_style, one)) for one in (*found, [vars(layer).get("forward")])]


def _style(layer: nn.Module) -> _Style | None:
    match _parts_of_style(layer):
        case [before], [after], []:
            return _torch_style(before, after)
        case [], [], [forward]:
            return _transformers_style(layer, forward)
    return None


def split_of(layers: Sequence[nn.Module], layout: str) -> Split | str | None:
    """None without tensor parallelism, and the reason if it is of a kind that we cannot follow."""
    hooked = [layer for layer in layers if layer._forward_hooks or "forward" in layer.__dict__]
    if not hooked or not any(any(_parts_of_style(layer)) for layer in hooked):
        return None
    *projections, down = map(_style, layers)
    first = projections[0]
    if first is None or down is None or any(other != first for other in projections):
        return UNKNOWN
    if (first.name, down.name) != ("ColwiseParallel", "RowwiseParallel"):
        return UNKNOWN
    stays_split = first.gives.is_shard(-1) and down.takes.is_shard(-1)
    # A DTensor of gate and up would be cut in the middle of all ranks' columns, not of this one's.
    if not stays_split or not (first.gives_local or layout in ("separate", "ungated")):
        return "its tensor-parallel plan gathers the intermediate units on every rank"
    return Split(first.takes, down.gives, down.gives_local)


def obstacle(layers: Sequence[Any], layout: str) -> str | None:
    """Why these weights are not one slice for each rank. Every rank finds the same."""
    *projections, down = weights = [layer.weight for layer in layers]
    if not all(_sharding.is_distributed(one) and one.dim() == 2 for one in weights):
        return UNKNOWN
    mesh, units = down.device_mesh, down.shape[1]
    if mesh.ndim != 1 or any(one.device_mesh != mesh for one in projections):
        return "its weights are sharded over more than the ranks of its tensor-parallel plan"
    axes = [getattr(one.placements[0], "dim", None) for one in weights]
    if axes[:-1] != [0] * len(projections) or axes[-1] not in (1, -1):
        return UNKNOWN
    is_packed, ranks = layout not in ("separate", "ungated"), mesh.size()
    if -(-units // ranks) * (ranks - 1) >= units or (is_packed and units % ranks):
        return f"its {units} units do not divide among {ranks} tensor-parallel ranks"
    return None


def local_params(layers: Sequence[Any]) -> list[Tensor]:
    """This rank's slices, in a bundle's order. Their gradients become DTensors."""
    weights = [layer.weight.to_local() for layer in layers]
    biases = [None if layer.bias is None else layer.bias.to_local() for layer in layers]
    if biases[-1] is not None and layers[-1].weight.device_mesh.get_local_rank():
        biases[-1] = biases[-1] - biases[-1].detach()  # one rank adds it, but all need its gradient
    return generated.with_biases(weights, biases, "out_in")


class _Arrived(torch.autograd.Function):
    """The plain tensor behind the result of an asynchronous collective."""

    @staticmethod
    def forward(ctx: Any, pending: Any) -> Tensor:
        return pending.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def whole_input(split: Split, x: Any, mesh: Any) -> Tensor:
    """All the tokens, as a plain tensor whose gradient is this rank's part of a sum."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, [split.takes], run_check=False)
    if not x.placements[0].is_replicate():
        x = x.redistribute(placements=[Replicate()])
    local = x.to_local(grad_placements=[Partial()])
    is_pending = not torch.compiler.is_compiling() and hasattr(local, "trigger_wait")
    return _Arrived.apply(local) if is_pending else local


def summed_result(split: Split, part: Tensor, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial

    y = DTensor.from_local(part, mesh, [Partial()], run_check=False)
    y = y.redistribute(placements=[split.gives])
    return y.to_local() if split.gives_local else y
