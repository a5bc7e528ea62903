"""One node in autograd's graph for a whole block, so that each gradient leaves once.

A non-reentrant checkpoint stops its replay when the last saved tensor has been packed, and a
Function's tensors are packed only after its forward returns. So saving and computing are two
Functions, in that order: the replay of a region that ends with this block stops between them.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

Grads = Sequence[Tensor | None]

_NO_CONTEXT = contextlib.nullcontext()


class Step(Protocol):
    """One call of a block. `saved` is the same list in both passes, though maybe recomputed."""

    def forward(self, saved: list[Tensor]) -> Tensor: ...

    def backward(self, dy: Tensor, saved: list[Tensor], wanted: Sequence[bool]) -> Grads: ...


class Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *saved: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return saved[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: None) -> Grads:
        """Runs only so that autograd releases the tensors."""
        return (None,) * len(ctx.needs_input_grad)


class TiledMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, receipt: Tensor | None, *saved: Tensor) -> Tensor:
        ctx.step, ctx.saver = step, None if receipt is None else receipt.grad_fn
        if receipt is None:
            ctx.save_for_backward(*saved)
        return step.forward(list(saved))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Grads:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "tilemlp has no second derivative, so create_graph=True cannot pass through a "
                "tiled MLP; call tilemlp.unpatch(model) first"
            )
        wanted = ctx.needs_input_grad[2:]
        grads = ctx.step.backward(dy, list((ctx.saver or ctx).saved_tensors), wanted)
        return (None, None, *grads, *[None] * (len(wanted) - len(grads)))


# Function.apply without its Python half, which serves torch.func. No transform comes this far.
_apply = super(torch.autograd.Function, TiledMLP).apply  # type: ignore[misc]


def wanted_grads(inputs: Sequence[Tensor]) -> list[bool]:
    is_on = torch.is_grad_enabled()
    return [is_on and tensor.requires_grad for tensor in inputs]


def save(saved: Sequence[Tensor]) -> Tensor | None:
    """Only a checkpoint needs the first Function, and a checkpoint works through these hooks."""
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return Save.apply(*saved) if is_hooked else None


def record(step: Step, saved: Sequence[Tensor]) -> Tensor:
    """Runs `step` forward, and later backward for those of `saved` that require a gradient."""
    # A tensor that has outlived a transform is still in its wrapper.
    return _apply(step, save(saved), *map(torch._C._functorch.unwrap_if_dead, saved))


@contextlib.contextmanager
def only_modes(modes: Sequence[Any]) -> Iterator[None]:
    with _python_dispatch._disable_current_modes(), contextlib.ExitStack() as stack:
        for mode in modes:
            _python_dispatch._push_mode(mode)
            stack.callback(_python_dispatch._pop_mode)
        yield


def outside_selective_checkpoint() -> contextlib.AbstractContextManager[None]:
    """Its policy would hold every tile's products, which backward computes again regardless."""
    if not torch._C._len_torch_dispatch_stack():
        return _NO_CONTEXT
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return only_modes([one for one in modes if type(one).__module__ != "torch.utils.checkpoint"])


TRANSFORMED = "it runs under a torch.func transform or forward-mode differentiation"


def is_transformed() -> bool:
    """Neither can see into a tiled block, and a tangent would be dropped without a word."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_inside_a_function() -> bool:
    """As a reentrant checkpoint's first run is. Unlike `no_grad`, that turns tangents off too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def autocast_type(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # `type` is slow
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
