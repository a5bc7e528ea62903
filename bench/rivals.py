"""The peers, each on the problem's own weights. Their packages are imported on first use."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bench import results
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


def sharing_weights(problem: Problem, build: Callable[[], nn.Module]) -> nn.Module:
    with torch.device("meta"):
        module = build()
    for name, weight in problem.layer.named_parameters():
        owner, _, attribute = name.partition(".")
        setattr(module.get_submodule(owner), attribute, weight)
    return module


def liger_has(shape: Shape) -> bool:
    return shape.gated and not shape.bias


def liger_untiled(problem: Problem) -> Forward:
    from liger_kernel.transformers import LigerGEGLUMLP, LigerSwiGLUMLP

    kind = LigerSwiGLUMLP if problem.shape.activation == "silu" else LigerGEGLUMLP
    return sharing_weights(problem, lambda: kind(config_of(problem.shape)))


def liger_tiled(problem: Problem, rows: int | None = None) -> Forward:
    from liger_kernel.transformers import LigerTiledGEGLUMLP, LigerTiledSwiGLUMLP

    kind = LigerTiledSwiGLUMLP if problem.shape.activation == "silu" else LigerTiledGEGLUMLP
    shards = math.ceil(problem.tokens / rows) if rows else None
    return sharing_weights(problem, lambda: kind(config_of(problem.shape), num_shards=shards))


def deepspeed_tiled(problem: Problem) -> Forward:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP

    layer = problem.layer
    shards = math.ceil(problem.tokens / problem.shape.hidden)  # as its documentation does
    return lambda x: TiledMLP.apply(Layer.forward, layer, x, shards, list(layer.parameters()))


FORWARDS: dict[str, Callable[[Problem], Forward]] = {
    results.UNTILED: lambda problem: problem.layer,
    results.COMPILED: lambda problem: torch.compile(problem.layer, dynamic=False),
    results.LIGER_UNTILED: liger_untiled,
    results.LIGER: liger_tiled,
    results.LIGER_4096: partial(liger_tiled, rows=4096),
    results.DEEPSPEED: deepspeed_tiled,
}
