"""Compares two functions numerically, on inputs of every size."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

# A token of each size, so that a clamp shows, the bend of an activation, and its slope at 0.
_SCALES = (0.0, 1e-3, 0.1, 0.5, 1.0, 3.0, 30.0, 1e3, 1e6)

# Leaves room for a forward that passes through fp32. The two GELUs differ by a hundred times this.
_TOLERANCE = 1e-6

DISAGREES = "its values or gradients are not those of the formula that it traces to"


@contextlib.contextmanager
def laboratory() -> Iterator[None]:
    """For running a stranger's code. It sees the same state every time, and leaves no trace in the
    random state or in an enclosing checkpoint."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]


def noise(*shape: int) -> Tensor:
    """Not from `randn`, whose type and device DeepSpeed overrides while it builds a model."""
    return torch.normal(0.0, 1.0, shape, dtype=torch.float64)


def scales(width: int = 256) -> Tensor:
    """A column of tokens' sizes. Narrow tokens get each size several times."""
    return torch.as_tensor(_SCALES, dtype=torch.float64).repeat(max(1, 256 // width))[:, None]


def close(actual: Tensor, expected: Tensor) -> bool:
    """Token by token, since their sizes are far apart. Large ones may overflow on both sides."""
    if actual.shape != expected.shape:
        return False
    actual, expected = actual.flatten(0, -2), expected.flatten(0, -2)
    errors, sizes = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
    overflows = ~sizes.isfinite() & ~actual.norm(dim=-1).isfinite()
    is_close = sizes.isfinite() & (errors <= _TOLERANCE * sizes)
    return bool((is_close | overflows).all() and is_close.sum() > overflows.sum())


def agree(
    first: Callable[..., Tensor],
    second: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    as_leaves: bool = False,
) -> bool:
    """In value, in gradient (which a detach or a custom backward changes) and in random draws.

    The functions may overwrite their arguments, unless they ask for them `as_leaves`.
    """
    outcomes = []
    for function in (first, second):
        torch.default_generator.manual_seed(1)
        with torch.enable_grad():
            sources = [tensor.clone().requires_grad_() for tensor in inputs]
            y = function(*(source if as_leaves else source.clone() for source in sources))
        outcomes.append((y, sources, torch.get_rng_state()))
    (y, sources, state), (other_y, other_sources, other_state) = outcomes
    if not (y.requires_grad and state.equal(other_state) and close(y, other_y)):
        return False
    direction = noise(*y.shape)
    grads, other_grads = (
        torch.autograd.grad(result, wrt, direction.to(result.dtype), materialize_grads=True)
        for result, wrt in ((y, sources), (other_y, other_sources))
    )
    return all(map(close, grads, other_grads))
