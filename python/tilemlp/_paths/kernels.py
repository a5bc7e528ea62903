"""The C API on tensors. Memory and streams are PyTorch's, and no pointer outlives its call.

A call's `inputs` are x, then the parameters. Those of routed experts end with two more: the routing
weights in fp32, and the experts' indices in int32.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilemlp import _capi as capi
from tilemlp import _forking
from tilemlp._building import cache
from tilemlp._capi import Param
from tilemlp._paths import flops
from tilemlp._policy import Policy

DTYPES = {
    torch.float32: capi.Dtype.FP32,
    torch.float16: capi.Dtype.FP16,
    torch.bfloat16: capi.Dtype.BF16,
}

# For each layout: its weights, then their biases, in the order that they are passed around.
_PACKED = (Param.GATE_UP, Param.DOWN), (Param.GATE_UP_BIAS, Param.DOWN_BIAS)
_PARAMS: dict[str, tuple[tuple[Param, ...], tuple[Param, ...]]] = {
    "ungated": ((Param.UP, Param.DOWN), (Param.UP_BIAS, Param.DOWN_BIAS)),
    "separate": (
        (Param.GATE, Param.UP, Param.DOWN),
        (Param.GATE_BIAS, Param.UP_BIAS, Param.DOWN_BIAS),
    ),
    "stacked": _PACKED,
    "interleaved": _PACKED,
}

# Decoding fills too little of a fused kernel's 128-row items, and few multiprocessors.
_DECODING_TOKENS = 32

FP8_GRAIN = 16  # TILEMLP_FP8_GRAIN

GradTypes = tuple[capi.Dtype, ...]  # of each input; NONE where unwanted


class Form(NamedTuple):
    """What the tensors' shapes do not say."""

    activation: str
    layout: str  # a key of _PARAMS
    weight_order: str
    dtype: torch.dtype  # to compute in, or with `fp8` to cast from and to
    fp8: bool = False
    routed: bool = False  # every parameter has a leading axis of experts


class Layer(NamedTuple):
    """All that a bundle depends on."""

    form: Form
    hidden: int
    intermediate: int
    bias: bool
    experts: tuple[int, int] | None = None  # how many there are, and how many a token goes to

    @property
    def params(self) -> tuple[Param, ...]:
        weights, biases = _PARAMS[self.form.layout]
        return weights + biases if self.bias else weights

    def spec(self) -> dict[str, object]:
        activation, layout, weight_order, dtype, fp8 = self.form[:5]
        dtype_name = DTYPES[dtype].name.lower()
        kind, routing = "mlp", {}
        if self.experts:
            count, top_k = self.experts
            kind, routing = f"moe_{top_k}of{count}", {"experts": {"count": count, "top_k": top_k}}
        return routing | {
            "name": f"{kind}_{self.hidden}x{self.intermediate}_{dtype_name}" + "_fp8" * fp8,
            "hidden": self.hidden,
            "intermediate": self.intermediate,
            "activation": activation,
            "gated": layout != "ungated",
            "bias": self.bias,
            "dtype": dtype_name,
            "layout": "separate" if layout == "ungated" else layout,
            "weight_order": weight_order,
            "compute": "fp8" if fp8 else "dtype",
        }


def weight_count(layout: str) -> int:
    return len(_PARAMS[layout][0])


def layer_of(form: Form, x: Tensor, params: Sequence[Tensor]) -> Layer:
    """Checks every shape and device against the down weight's."""
    weights = weight_count(form.layout)
    down, step = params[weights - 1], 1 if form.weight_order == "out_in" else -1
    if down.dim() != 2 + form.routed or not down.numel():
        kind = "a matrix for each expert" if form.routed else "a matrix"
        raise ValueError(f"tilemlp: down must be {kind}, but has shape {tuple(down.shape)}")
    hidden, units = down.shape[-2:][::step]
    if x.shape[-1:] != (hidden,):
        raise ValueError(f"tilemlp: x has shape {tuple(x.shape)}, but the hidden size is {hidden}")
    experts = None
    if form.routed:
        *params, _, indices = params
        experts = len(down), indices.shape[-1]
    layer = Layer(form, hidden, units, len(params) > weights, experts)
    width = 2 * units if Param.GATE_UP in layer.params else units
    first = weights - 1
    shapes = [(width, hidden)[::step]] * first + [down.shape[-2:]] + [(width,)] * first
    shapes = [(*down.shape[:-2], *shape) for shape in [*shapes, (hidden,)]]
    for param, tensor, shape in zip(layer.params, params, shapes, strict=False):
        if tensor.is_cuda and x.is_cuda and tensor.device != x.device:
            raise ValueError(
                f"tilemlp: {param.name.lower()} is on {tensor.device}, but x on {x.device}. "
                "nn.DataParallel is not supported: start a process for each card, with torchrun"
            )
        if tensor.shape != shape or tensor.device != x.device:
            raise ValueError(
                f"tilemlp: {param.name.lower()} has shape {tuple(tensor.shape)} on "
                f"{tensor.device}, but x and down call for {tuple(shape)} on {x.device}"
            )
    return layer


def _readable(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Dense, of one type, apart from each other, and aligned: copies of those that are not.

    Copying an unaligned weight costs far less than the fused path saves.
    """
    result: list[Tensor] = []
    spans: list[tuple[int, int]] = []
    for tensor in tensors:
        if hasattr(type(tensor), "trigger_wait"):  # the result of a collective that is under way
            tensor = tensor.trigger_wait()
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError(
                f"tilemlp: a tensor of shape {tuple(tensor.shape)} has no memory: it is sharded, "
                "and was used outside the module that gathers it"
            )
        start = tensor.data_ptr()
        end = start + tensor.nbytes
        if (
            tensor.dtype != dtype
            or not tensor.is_contiguous()
            or start % 16
            or any(start < other_end and other < end for other, other_end in spans)
        ):
            tensor = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        else:
            spans.append((start, end))
        result.append(tensor)
    return result


class Kernels:
    """One layer's bundle on one device, shared by every module of that shape."""

    def __init__(self, layer: Layer, device: torch.device, tf32: bool) -> None:
        self.layer, self.device = layer, device
        self._card = device.index if device.type == "cuda" else None
        self._params = tuple(map(int, layer.params))
        card = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        library = cache.load(layer.spec(), card)
        config = library.config(0)
        config.tf32 = tf32
        with self._on_device():
            self._context = capi.Context(library, config)
        self._lock = _forking.Lock()  # a context serves one thread at a time
        self._plan = functools.lru_cache(maxsize=256)(self._make_plan)

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        is_current = self._card is None or self._card == torch._C._cuda_getDevice()
        return contextlib.nullcontext() if is_current else torch.cuda.device(self.device)

    def _make_plan(self, tokens: int, policy: Policy, grads: GradTypes) -> capi.Plan:
        decoding = tokens <= _DECODING_TOKENS and not any(grads)
        # FP8 has no library path, and that of experts waits for the GPU.
        has_library_path = not (self.layer.form.fp8 or self.layer.experts)
        options = capi.PlanOptions(
            tokens=tokens,
            tile=capi.TilePolicy(policy.kind, policy.value),
            keep=policy.keep,
            dx=grads[0] if grads else capi.Dtype.NONE,
            path=capi.Path.LIBRARY if decoding and has_library_path else capi.Path.AUTO,
        )
        for param, dtype in zip(self.layer.params, grads[1:], strict=False):
            options.grads[param] = dtype
        if self.layer.experts and grads and grads[-2]:
            options.routing_grad = capi.Dtype.FP32
        with self._lock.current:
            return capi.Plan(self._context, options)

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _run(
        self,
        call: Callable[[capi.Args], None],
        plan: capi.Plan,
        args: capi.Args,
        params: Sequence[Tensor],
        routing: Sequence[Tensor],
        kept: Tensor | None,
    ) -> None:
        if routing:
            routing = [_readable([tensor], tensor.dtype)[0] for tensor in routing]
            args.routing_weights, args.routing_indices = (tensor.data_ptr() for tensor in routing)
        # Freed on return: the allocator hands it on only to later work on the same stream.
        workspace = self.allocate(plan.info.workspace_bytes)
        args.workspace, args.workspace_bytes = workspace.data_ptr(), workspace.numel()
        if kept is not None:
            args.saved, args.saved_bytes = kept.data_ptr(), kept.numel()
        weights = args.weights
        for param, tensor in zip(self._params, params, strict=True):
            weights[param] = tensor.data_ptr()
        if self._card is not None:
            args.stream = torch._C._cuda_getCurrentRawStream(self._card)
        with self._lock.current, self._on_device():
            call(args)

    def forward(self, plan: capi.Plan, inputs: Sequence[Tensor], kept: Tensor | None) -> Tensor:
        end = 1 + len(self._params)
        x, *params = _readable(inputs[:end], self.layer.form.dtype)
        y = x.new_empty(x.shape)
        args = capi.Args(x=x.data_ptr(), y=y.data_ptr())
        self._run(plan.forward, plan, args, params, inputs[end:], kept)
        if flops.are_watched():
            flops.announce(y, flops.of_forward(inputs, weight_count(self.layer.form.layout)))
        return y

    def backward(
        self,
        policy: Policy,
        dy: Tensor,
        inputs: Sequence[Tensor],
        wanted: Sequence[bool],
        kept: Tensor | None,
    ) -> list[Tensor | None]:
        """The gradient of each wanted input, in that input's type."""
        dtype = self.layer.form.dtype
        if kept is None:
            policy = policy._replace(keep=capi.KEEP_NONE)
        plan = self.plan_for(policy, inputs, wanted)
        grads = [
            tensor.new_empty(tensor.shape, dtype=self._grad_type(tensor)) if needed else None
            for tensor, needed in zip(inputs, wanted, strict=True)
        ]
        pointers = [None if grad is None else grad.data_ptr() for grad in grads]
        end = 1 + len(self._params)
        x, *params, dy = _readable([*inputs[:end], dy], dtype)
        args = capi.Args(x=x.data_ptr(), dy=dy.data_ptr(), dx=pointers[0])
        for param, pointer in zip(self._params, pointers[1:end], strict=True):
            args.grads[param] = pointer
        if self.layer.experts:
            args.routing_grad = pointers[end]
        self._run(plan.backward, plan, args, params, inputs[end:], kept)
        if flops.are_watched():
            weights = weight_count(self.layer.form.layout)
            flops.announce(dy, flops.of_backward(inputs, weights, wanted, plan.info.kept_rows))
        return [
            grad if grad is None or grad.dtype == tensor.dtype else grad.to(tensor.dtype)
            for grad, tensor in zip(grads, inputs, strict=True)
        ]

    def _grad_type(self, tensor: Tensor) -> torch.dtype:
        """What autocast narrowed gets its gradient straight from the fp32 sum."""
        return tensor.dtype if tensor.dtype == self.layer.form.dtype else torch.float32

    def plan_for(
        self, policy: Policy, inputs: Sequence[Tensor], wanted: Sequence[bool] = ()
    ) -> capi.Plan:
        grads = tuple(
            DTYPES[self._grad_type(tensor)] if needed else capi.Dtype.NONE
            for tensor, needed in zip(inputs, wanted, strict=False)
        )
        return self._plan(inputs[0].numel() // self.layer.hidden, policy, grads)


_open = functools.cache(Kernels)
_checked: dict[tuple[object, ...], Kernels] = {}


def kernels_for(form: Form, inputs: Sequence[Tensor]) -> Kernels:
    x, *params = inputs
    wide = x.is_cuda and form.dtype == torch.float32
    tf32 = wide and torch.backends.cuda.matmul.fp32_precision == "tf32"
    fixed, top_k = (params[:-2], params[-1].shape[-1]) if form.routed else (params, 0)
    key = (form, tf32, top_k, x.shape[-1:], x.device, *[(one.shape, one.device) for one in fixed])
    if (kernels := _checked.get(key)) is None:
        kernels = _checked[key] = _open(layer_of(form, x, params), x.device, tf32)
    return kernels
