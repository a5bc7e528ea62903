"""Steps that add to 16-bit gradients, as a trainer in C such as llm.c makes them.

They are too short to launch from Python, so each is captured in a CUDA graph.
"""

import abc
from functools import cached_property

import torch
from tilemlp import _capi as capi

from bench.contender import Contender, record_errors, require_right
from bench.ours import PARAMS, Bundle, describe
from bench.policy import Policy
from bench.problem import Problem
from bench.results import Measurement


class Adding(Contender):
    @abc.abstractmethod
    def launch(self) -> None:
        """Queues a step on the current stream, with its results in the problem's outputs."""

    @cached_property
    def graph(self) -> torch.cuda.CUDAGraph:
        self.launch()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.launch()
        return graph

    def step(self) -> None:
        self.graph.replay()

    def admit(self, record: Measurement) -> None:
        """Each gradient starts as minus half of what the step should add to it."""
        problem, graph = self.problem, self.graph
        starts = {}
        for name, output in problem.outputs.items():
            output.fill_(torch.nan)
            if name in PARAMS:
                starts[name] = output.copy_(problem.reference.exact[name] / -2).float()
        graph.replay()
        added = {name: problem.outputs[name] - start for name, start in starts.items()}
        record_errors(record, problem, problem.outputs | added)
        require_right(record, problem)


class AddingBundle(Adding):
    def __init__(self, problem: Problem, context: capi.Context, policy: Policy) -> None:
        self.problem, self.bundle = problem, Bundle(problem, context, policy)
        for param in PARAMS.values():
            self.bundle.args.add_grads[param] = True

    def launch(self) -> None:
        self.bundle.args.stream = torch.cuda.current_stream().cuda_stream
        self.bundle.step()

    def admit(self, record: Measurement) -> None:
        record.plan = describe(self.bundle.info)
        record.scratch = sum(buffer.fill_(0xFF).numel() for buffer in self.bundle.scratch)
        super().admit(record)


class PlainCublasLt(Adding):
    """GPT-2's layer as one call for each product, with the biases in cuBLASLt's epilogue."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @torch.no_grad()
    def launch(self) -> None:
        x, dy, out = self.problem.x, self.problem.dy, self.problem.outputs
        up, down = self.problem.layer.up_proj, self.problem.layer.down_proj
        pre = torch.addmm(up.bias, x, up.weight.T)
        value = self.problem.layer.act_fn(pre)
        torch.addmm(down.bias, value, down.weight.T, out=out["y"])

        out["down_proj.bias"] += dy.sum(0)
        out["down_proj.weight"].addmm_(dy.T, value)
        pre_grad = torch.ops.aten.gelu_backward(dy @ down.weight, pre, approximate="tanh")
        out["up_proj.bias"] += pre_grad.sum(0)
        out["up_proj.weight"].addmm_(pre_grad.T, x)
        torch.mm(pre_grad, up.weight, out=out["dx"])
