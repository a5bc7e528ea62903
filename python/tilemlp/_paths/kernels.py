"""The C API on tensors. Memory and streams are PyTorch's, and no pointer outlives its call.

A call's `inputs` are x, then the parameters. Those of routed experts end with two more: the routing
weights in fp32, and the experts' indices in int32.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilemlp import _capi as capi
from tilemlp import _forking
from tilemlp._building import cache
from tilemlp._paths import flops
from tilemlp._paths.constants import NONE, Constants
from tilemlp._paths.layer import DTYPES, WEIGHTS, Form, Layer, layer_of
from tilemlp._policy import Policy

# Decoding fills too little of a fused kernel's 128-row items, and few multiprocessors.
_DECODING_TOKENS = 32

FP8_GRAIN = 16  # TILEMLP_FP8_GRAIN

GradTypes = tuple[capi.Dtype, ...]  # of each input; NONE where unwanted


def _readable(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype | None]) -> list[Tensor]:
    """Dense, of those types, apart from each other, and aligned: copies of those that are not.

    Copying an unaligned weight costs far less than the fused path saves.
    """
    result: list[Tensor] = []
    spans: list[tuple[int, int]] = []
    for tensor, dtype in zip(tensors, dtypes, strict=False):
        dtype = dtype or tensor.dtype
        if wait := getattr(type(tensor), "trigger_wait", None):  # a collective is under way
            tensor = wait(tensor)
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
            tensor = tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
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
        # Of x, the parameters, and dy.
        self._dtypes = layer.form.dtype, *map(layer.stored_type, layer.params), layer.form.dtype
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

    def _path_for(self, tokens: int, grads: GradTypes) -> capi.Path:
        decoding = tokens <= _DECODING_TOKENS and not any(grads)
        # FP8 has no library path, and that of experts waits for the GPU.
        has_library_path = not (self.layer.form.fp8 or self.layer.experts)
        return capi.Path.LIBRARY if decoding and has_library_path else capi.Path.AUTO

    def _make_plan(self, tokens: int, policy: Policy, grads: GradTypes) -> capi.Plan:
        options = capi.PlanOptions(
            tokens=tokens,
            tile=capi.TilePolicy(policy.kind, policy.value),
            keep=policy.keep,
            dx=grads[0] if grads else capi.Dtype.NONE,
            path=self._path_for(tokens, grads),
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
        constants: Constants,
    ) -> None:
        if routing:
            routing = _readable(routing, (None, None))
            args.routing_weights, args.routing_indices = (tensor.data_ptr() for tensor in routing)
        if constants is not NONE:
            constants.write(args, WEIGHTS[self.layer.form.layout])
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

    def forward(
        self,
        plan: capi.Plan,
        inputs: Sequence[Tensor],
        kept: Tensor | None,
        constants: Constants = NONE,
    ) -> Tensor:
        end = 1 + len(self._params)
        x, *params = _readable(inputs[:end], self._dtypes)
        y = x.new_empty(x.shape)
        args = capi.Args(x=x.data_ptr(), y=y.data_ptr())
        self._run(plan.forward, plan, args, params, inputs[end:], kept, constants)
        if flops.are_watched():
            flops.announce(y, flops.of_forward(self.layer, inputs))
        return y

    def backward(
        self,
        policy: Policy,
        dy: Tensor,
        inputs: Sequence[Tensor],
        wanted: Sequence[bool],
        kept: Tensor | None,
        constants: Constants = NONE,
    ) -> list[Tensor | None]:
        """The gradient of each wanted input, in that input's type."""
        if kept is None:
            policy = policy._replace(keep=capi.KEEP_NONE)
        plan = self.plan_for(policy, inputs, wanted)
        grads = [
            tensor.new_empty(tensor.shape, dtype=self._grad_type(tensor)) if needed else None
            for tensor, needed in zip(inputs, wanted, strict=True)
        ]
        pointers = [None if grad is None else grad.data_ptr() for grad in grads]
        end = 1 + len(self._params)
        x, *params, dy = _readable([*inputs[:end], dy], self._dtypes)
        args = capi.Args(x=x.data_ptr(), dy=dy.data_ptr(), dx=pointers[0])
        for param, pointer in zip(self._params, pointers[1:end], strict=True):
            args.grads[param] = pointer
        if self.layer.experts:
            args.routing_grad = pointers[end]
        self._run(plan.backward, plan, args, params, inputs[end:], kept, constants)
        if flops.are_watched():
            flops.announce(dy, flops.of_backward(self.layer, inputs, wanted, plan.info.kept_rows))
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
