"""Whether a subclass of `nn.Linear` with a forward of its own still computes a plain product."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tilemlp._patching import standin
from tilemlp._patching.premises import Premises
from tilemlp._patching.structure import is_stacked
from tilemlp._paths import state
from tilemlp._paths.draws import Draws
from tilemlp._tracing import probes

_INPUTS, _OUTPUTS = 32, 48  # of the small copy that is run

# Besides views. A collective, a clamp or a quantiser shows as something else, whatever its values.
_OPERATORS = {"mm", "addmm", "bmm", "add", "sum", "clone", "_unsafe_view", "_to_copy"}

_MOST_VERDICTS = 16  # for one class, whose forward may name something that never stops changing
_verdicts: dict[tuple[object, ...], tuple[tuple[Premises, bool], ...]] = {}


class _OnlyAProduct(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func.overloadpacket.__name__.removesuffix("_") not in _OPERATORS:
            raise ValueError(f"it calls {func}")
        return func(*args, **kwargs or {})


def _snapshot(copy: nn.Module) -> state.Snapshot:
    own, others = state.held_by(copy)
    return state.Snapshot([*own, *state.reached_from(others)])


def _without_effects(copy: nn.Module, x: Tensor) -> Tensor:
    """A first call may set something up, but the kernels could not do so for every call."""
    at_first, draws = _snapshot(copy), Draws(state.held_by(copy)[1])
    try:
        type(copy).forward(copy, x.clone())
        before = _snapshot(copy)
        y = type(copy).forward(copy, x)
        if before.has_changed() or draws.have_happened():
            raise ValueError("it has an effect")
        return y
    finally:
        at_first.restore()
        draws.undo()


def _computes_a_product(layer: nn.Linear, training: bool) -> bool:
    copy = standin.shell(layer, standin.kind_of(layer))
    shape = (2, _OUTPUTS) if is_stacked(layer) else (_OUTPUTS,)
    counts_both = is_stacked(layer) and layer.out_features != layer.weight.shape[1]
    outputs = 2 * _OUTPUTS if counts_both else _OUTPUTS
    vars(copy).update(in_features=_INPUTS, out_features=outputs, training=training)

    def theirs(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        vars(copy).update(weight=weight, bias=None if bias is None else bias.view(shape))
        return _without_effects(copy, x)

    def plain(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        flat = functional.linear(x, weight.flatten(0, -2), None if bias is None else bias[0])
        return flat.unflatten(-1, shape)

    inputs = [probes.noise(2, 3, _INPUTS), probes.noise(*shape, _INPUTS)]
    inputs += [] if layer.bias is None else [probes.noise(1, torch.Size(shape).numel())]
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        sources = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        dy = probes.noise(2, 3, *shape).to(dtype)
        with torch.enable_grad(), _OnlyAProduct():
            y = theirs(*sources)
            torch.autograd.grad(y, sources, dy)
        if y.dtype != dtype:
            return False
    return probes.agree(theirs, plain, inputs, as_leaves=True)


def _examine(layer: nn.Linear) -> bool:
    held = {name for name, value in standin.attributes(layer).items() if isinstance(value, Tensor)}
    if not held <= {"weight", "bias"}:
        return False
    with probes.laboratory():
        try:
            return all(_computes_a_product(layer, training) for training in (False, True))
        except Exception:  # a stranger's forward may raise anything
            return False


def _holds_a_slice(layer: nn.Linear) -> bool:
    """Of the weight that it declares, so that its forward has to talk to other ranks."""
    shape = layer.weight.shape
    if len(shape) < 2:  # a wrapper has it sharded for now
        return False
    outputs = (shape[-2], shape[0] * shape[-2]) if len(shape) == 3 else (shape[0],)
    return shape[-1] != layer.in_features or layer.out_features not in outputs


def is_plain(layer: nn.Module) -> bool:
    """A verdict serves every layer of its class for which the values that forward names agree."""
    if not isinstance(layer, nn.Linear) or layer._modules or _holds_a_slice(layer):
        return False
    kind = type(layer)
    key = (kind, tuple(layer._parameters), tuple(layer._buffers), layer.bias is None)
    known = _verdicts.get(key, ())
    if torch.compiler.is_compiling():  # which checks only some premises, so several may hold
        found = [verdict for premises, verdict in known if premises.hold_when_compiled(layer)]
        return len(found) > 0 and all(found)
    for premises, verdict in known:
        if premises.hold(layer):
            return verdict
    verdict = _examine(layer)
    _verdicts[key] = ((Premises(layer, kind.forward), verdict), *known)[:_MOST_VERDICTS]
    return verdict
