"""The peers, each on the problem's own weights. Their packages are imported on first use."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bench import results, tuning
from bench.contender import Contender, record_errors
from bench.problem import Layer, Problem, Results, autograd_step
from bench.results import Measurement
from bench.shapes import Shape

Forward = Callable[[Tensor], Tensor]


class Autograd(Contender):
    def __init__(self, problem: Problem, forward: Forward, checkpointed: bool = False) -> None:
        self.problem = problem
        self.forward = (
            partial(checkpoint, forward, use_reentrant=False) if checkpointed else forward
        )

    def step(self) -> Results:
        return autograd_step(self.forward, self.problem.layer, self.problem.x, self.problem.dy)

    def measure_scratch(self) -> int:
        """The peak of one step, beyond its inputs and results."""
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result_bytes = sum(tensor.nbytes for tensor in self.step().values())
        return torch.cuda.max_memory_allocated() - before - result_bytes

    def admit(self, record: Measurement) -> None:
        self.problem.reference  # noqa: B018 (its peak comes before the results take memory)
        record_errors(record, self.problem, self.step())
        record.scratch = self.measure_scratch()


def config_of(shape: Shape) -> SimpleNamespace:
    return SimpleNamespace(
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        hidden_act={"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh"}[shape.activation],
    )


def sharing_weights(layer: nn.Module, build: Callable[[], nn.Module]) -> nn.Module:
    """The module that `build` makes, with the projections of `layer` in place of its own."""
    with torch.device("meta"):
        module = build()
    for name, child in layer.named_children():
        if name.endswith("_proj"):
            setattr(module, name, child)
    return module


def liger_has(shape: Shape) -> bool:
    return shape.gated and not shape.bias


def liger_untiled(problem: Problem) -> Forward:
    from liger_kernel.transformers import LigerGEGLUMLP, LigerSwiGLUMLP

    kind = LigerSwiGLUMLP if problem.shape.activation == "silu" else LigerGEGLUMLP
    return sharing_weights(problem.layer, lambda: kind(config_of(problem.shape)))


def liger_fused(problem: Problem) -> Forward:
    """Liger's other untiled layer, whose Triton kernels also make some of the products."""
    from liger_kernel.transformers import LigerMLP

    tuning.shorten_liger()
    module = sharing_weights(problem.layer, lambda: LigerMLP(config_of(problem.shape)))
    return lambda x: module(x.unsqueeze(0)).squeeze(0)


def liger_tiled(problem: Problem, rows: int | None = None) -> Forward:
    from liger_kernel.transformers import LigerTiledGEGLUMLP, LigerTiledSwiGLUMLP

    kind = LigerTiledSwiGLUMLP if problem.shape.activation == "silu" else LigerTiledGEGLUMLP
    shards = math.ceil(problem.tokens / rows) if rows else None
    return sharing_weights(problem.layer, lambda: kind(config_of(problem.shape), num_shards=shards))


def deepspeed_tiled(problem: Problem) -> Forward:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP

    layer = problem.layer
    shards = math.ceil(problem.tokens / problem.shape.hidden)  # as its documentation does
    return lambda x: TiledMLP.apply(Layer.forward, layer, x, shards, list(layer.parameters()))


class Quack(Autograd):
    """quack's fused SwiGLU layer, on a copy of the weights with gate and up interleaved.

    Its own `recompute` stands in for checkpointing, which would cost it one more product.
    """

    def __init__(self, problem: Problem, recompute: bool) -> None:
        tuning.shorten_quack()
        from quack.mlp import MLP

        shape, weights = problem.shape, problem.layer.state_dict()
        with torch.device("meta"):
            self.mlp = MLP(
                shape.hidden, shape.intermediate, activation="swiglu", recompute=recompute
            )
        pairs = torch.stack([weights["gate_proj.weight"], weights["up_proj.weight"]], dim=1)
        own = {"fc1.weight": pairs.flatten(0, 1), "fc2.weight": weights["down_proj.weight"]}
        self.mlp.load_state_dict(own, assign=True)
        super().__init__(problem, self.mlp)

    def step(self) -> Results:
        found = autograd_step(self.mlp, self.mlp, self.problem.x, self.problem.dy)
        pairs = found.pop("fc1.weight")
        found["down_proj.weight"] = found.pop("fc2.weight")
        return found | {"gate_proj.weight": pairs[0::2], "up_proj.weight": pairs[1::2]}


FORWARDS: dict[str, Callable[[Problem], Forward]] = {
    results.UNTILED: lambda problem: problem.layer,
    results.COMPILED: lambda problem: torch.compile(problem.layer, dynamic=False),
    results.LIGER_UNTILED: liger_untiled,
    results.LIGER_FUSED: liger_fused,
    results.LIGER: liger_tiled,
    results.LIGER_4096: partial(liger_tiled, rows=4096),
    results.DEEPSPEED: deepspeed_tiled,
}

NAMES = (*FORWARDS, results.QUACK)


def contender(name: str, problem: Problem, checkpointed: bool) -> Autograd:
    if name == results.QUACK:
        return Quack(problem, recompute=checkpointed)
    return Autograd(problem, FORWARDS[name](problem), checkpointed)
