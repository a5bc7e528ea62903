"""The C API on tensors. Memory and streams are PyTorch's, and no pointer outlives its call.

A call's `inputs` are x, then the parameters. Those of routed experts end with two more: the routing
weights in fp32, and the experts' indices in int32.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilemlp import _capi as capi
from tilemlp import _forking
from tilemlp._building import cache
from tilemlp._paths import flops
from tilemlp._paths.constants import NONE, Constants
from tilemlp._paths.layer import DTYPES, PLAIN_TYPES, WEIGHTS, Form, Layer, layer_of
from tilemlp._policy import Policy

# Decoding fills too little of a fused kernel's 128-row items, and few multiprocessors.
_DECODING_TOKENS = 32

FP8_GRAIN = 16  # TILEMLP_FP8_GRAIN

GradTypes = tuple[torch.dtype | None, ...]  # of each input; None where unwanted

_SHAPE_AND_DEVICE = operator.attrgetter("shape", "device")
_BLANK_ARGS = bytes(capi.Args())  # a copy is made in a fraction of the constructor's time


def _readable(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype | None]) -> list[Tensor]:
    """Dense, of those types, apart from each other, and aligned: copies of those that are not.

    Copying an unaligned weight costs far less than the fused path saves.
    """
    result: list[Tensor] = []
    spans: list[tuple[int, int]] = []
    tensor: Any
    for index, tensor in enumerate(tensors):
        if type(tensor) not in PLAIN_TYPES and hasattr(type(tensor), "trigger_wait"):
            tensor = tensor.trigger_wait()  # a collective is under way
        if not tensor.untyped_storage().nbytes() and tensor.numel():
            raise RuntimeError(
                f"tilemlp: a tensor of shape {tuple(tensor.shape)} has no memory: it is sharded, "
                "and was used outside the module that gathers it"
            )
        dtype, start = dtypes[index] or tensor.dtype, tensor.data_ptr()
        end = start + tensor.nbytes
        is_fit = tensor.dtype is dtype and start % 16 == 0 and tensor.is_contiguous()
        for other_start, other_end in spans:
            if start < other_end and other_start < end:
                is_fit = False
        if is_fit:
            spans.append((start, end))
        else:
            tensor = tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
        result.append(tensor)
    return result


class Kernels:
    """One layer's bundle on one device, shared by every module of that shape."""

    def __init__(self, layer: Layer, device: torch.device, tf32: bool) -> None:
        self.layer, self.device = layer, device
        self._card = device.index if device.type == "cuda" else None
        self._params = tuple(map(int, layer.params))
        own, routing = layer.form.dtype, (None, None) if layer.experts else ()
        self._dtypes = own, *map(layer.stored_type, layer.params), *routing, own  # the last is dy's
        card = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        library = cache.load(layer.spec(), card)
        config = library.config(0)
        config.tf32 = tf32
        with torch.cuda.device(-1 if self._card is None else self._card):  # -1 does nothing
            self._context = capi.Context(library, config)
        self._lock = _forking.Lock()  # a context serves one thread at a time
        self._plan = functools.lru_cache(maxsize=256)(self._make_plan)

    def _path_for(self, tokens: int, grads: GradTypes) -> capi.Path:
        decoding = tokens <= _DECODING_TOKENS and not any(grads)
        # FP8 has no library path, and that of experts waits for the GPU.
        has_library_path = not (self.layer.form.fp8 or self.layer.experts)
        return capi.Path.LIBRARY if decoding and has_library_path else capi.Path.AUTO

    def _make_plan(self, elements: int, policy: Policy, grads: GradTypes) -> capi.Plan:
        tokens = elements // self.layer.hidden
        types = [DTYPES[dtype] if dtype else capi.Dtype.NONE for dtype in grads]
        options = capi.PlanOptions(
            tokens=tokens,
            tile=capi.TilePolicy(policy.kind, policy.value),
            keep=policy.keep,
            dx=types[0],
            path=self._path_for(tokens, grads),
        )
        for param, dtype in zip(self._params, types[1:], strict=False):
            options.grads[param] = dtype
        if self.layer.experts and grads[-2]:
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
        inputs: Sequence[Tensor],
        kept: Tensor | None,
        constants: Constants,
    ) -> None:
        """Adds to `args` what both passes take. The `inputs` are readable."""
        args.x, weights = inputs[0].data_ptr(), args.weights
        for index, param in enumerate(self._params, 1):
            weights[param] = inputs[index].data_ptr()
        if self.layer.experts:
            args.routing_weights = inputs[-2].data_ptr()
            args.routing_indices = inputs[-1].data_ptr()
        if constants is not NONE:
            constants.write(args, WEIGHTS[self.layer.form.layout])
        # Freed on return: the allocator hands it on only to later work on the same stream.
        args.workspace_bytes = size = plan.info.workspace_bytes
        workspace = self.allocate(size)
        args.workspace = workspace.data_ptr()
        if kept is not None:
            args.saved, args.saved_bytes = kept.data_ptr(), kept.numel()
        card = self._card
        if card is not None:
            args.stream = torch._C._cuda_getCurrentRawStream(card)
        with self._lock.current:
            if card is None or card == torch._C._cuda_getDevice():
                call(args)
            else:
                with torch.cuda.device(card):
                    call(args)

    def forward(
        self,
        plan: capi.Plan,
        inputs: Sequence[Tensor],
        kept: Tensor | None,
        constants: Constants = NONE,
    ) -> Tensor:
        readable = _readable(inputs, self._dtypes)
        y = torch.empty_like(readable[0])
        args = capi.Args.from_buffer_copy(_BLANK_ARGS)
        args.y = y.data_ptr()
        self._run(plan.forward, plan, args, readable, kept, constants)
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
        if kept is None and policy.keep != capi.KEEP_NONE:
            policy = policy._replace(keep=capi.KEEP_NONE)
        types = self._grad_types(inputs, wanted)
        plan = self._plan(inputs[0].numel(), policy, types)
        *readable, dy = _readable([*inputs, dy], self._dtypes)
        grads = [
            None if dtype is None else torch.empty_like(readable[index], dtype=dtype)
            for index, dtype in enumerate(types)
        ]
        pointers = [None if grad is None else grad.data_ptr() for grad in grads]
        args = capi.Args.from_buffer_copy(_BLANK_ARGS)
        args.dy, args.dx, param_grads = dy.data_ptr(), pointers[0], args.grads
        for index, param in enumerate(self._params, 1):
            param_grads[param] = pointers[index]
        if self.layer.experts:
            args.routing_grad = pointers[-2]
        self._run(plan.backward, plan, args, readable, kept, constants)
        if flops.are_watched():
            flops.announce(dy, flops.of_backward(self.layer, inputs, wanted, plan.info.kept_rows))
        for index, grad in enumerate(grads):
            if grad is not None and grad.dtype is not inputs[index].dtype:
                grads[index] = grad.to(inputs[index].dtype)
        return grads

    def _grad_types(self, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> GradTypes:
        """What autocast narrowed gets its gradient straight from the fp32 sum."""
        own = self.layer.form.dtype
        types = [
            (own if tensor.dtype is own else torch.float32) if wanted[index] else None
            for index, tensor in enumerate(inputs)
        ]
        return tuple(types)

    def plan_for(
        self, policy: Policy, inputs: Sequence[Tensor], wanted: Sequence[bool]
    ) -> capi.Plan:
        return self._plan(inputs[0].numel(), policy, self._grad_types(inputs, wanted))


_open = functools.cache(Kernels)
_checked: dict[tuple[object, ...], Kernels] = {}


def kernels_for(form: Form, inputs: Sequence[Tensor]) -> Kernels:
    x, params = inputs[0], inputs[1:]
    wide = form.dtype is torch.float32 and x.is_cuda
    tf32 = wide and torch.backends.cuda.matmul.fp32_precision == "tf32"
    fixed, top_k = (params[:-2], params[-1].shape[-1]) if form.routed else (params, 0)
    width = x.shape[-1] if x.ndim else None
    key = (form, tf32, top_k, width, x.device, *map(_SHAPE_AND_DEVICE, fixed))
    if (kernels := _checked.get(key)) is None:
        kernels = _checked[key] = _open(layer_of(form, x, params), x.device, tf32)
    return kernels
