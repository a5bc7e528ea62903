"""One layer of routed experts with its routing, and the contenders that run it."""

import copy
from functools import cached_property, partial
from typing import Any

import tilemlp
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

from bench import results, tuning
from bench.contender import Contender, record_errors, require_identical, require_right
from bench.lineup import Lineup
from bench.problem import Problem, Reference, Results, autograd_step, relative_errors
from bench.results import Measurement, checkpointed
from bench.rivals import Autograd, Forward
from bench.shapes import Mixture

GROUPED = "grouped_mm"
COMPILED = "grouped_mm compiled"
SONIC = "SonicMoE"

# The deviation of a bias on each expert's score, beside noise of deviation 1. Of Qwen3-30B-A3B's
# 128 experts, some then get no row, and the busiest about ten times its share.
UNEVENNESS = 0.8


class Routed(nn.Module):
    """transformers' experts under a fixed routing, whose weights want a gradient too."""

    def __init__(self, shape: Mixture, tokens: int) -> None:
        super().__init__()
        config = Qwen3MoeConfig(
            hidden_size=shape.hidden,
            moe_intermediate_size=shape.intermediate,
            num_experts=shape.count,
        )
        config._experts_implementation = "grouped_mm"
        self.experts = Qwen3MoeExperts(config).bfloat16()
        for parameter in self.experts.parameters():
            nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
        bias = torch.randn(shape.count) * UNEVENNESS * shape.is_uneven
        scores, self.index = (torch.randn(tokens, shape.count) + bias).topk(shape.top_k)
        self.weights = nn.Parameter(scores.softmax(-1).bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.index, self.weights)


class MixtureProblem(Problem):
    def __init__(self, shape: Mixture, tokens: int, device: str) -> None:
        self.shape, self.mixture, self.tokens, self.device = shape, shape, tokens, device
        torch.manual_seed(0)
        with torch.device(device):
            self.routed = Routed(shape, tokens)
            self.x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16)
            self.dy = torch.randn_like(self.x)
        self.layer: Any = self.routed
        rows = self.routed.index.flatten().bincount(minlength=shape.count)
        print(f"  {shape.top_k} of {shape.count} experts, with {rows.min()} to {rows.max()} rows")

    @cached_property
    def reference(self) -> Reference:
        """By autograd in fp32 with TF32, an expert at a time."""
        layer, stacks = self.routed, dict(self.routed.experts.named_parameters("experts"))
        like = {"y": self.x, "dx": self.x, "weights": layer.weights} | stacks
        exact = {name: torch.zeros_like(one, dtype=torch.float32) for name, one in like.items()}
        torch.backends.cuda.matmul.allow_tf32 = True
        for expert in range(self.mixture.count):
            tokens, places = torch.where(layer.index == expert)
            slices = [self.x[tokens], layer.weights[tokens, places]]
            slices += [stack[expert] for stack in stacks.values()]
            x, weights, gate_up, down = (one.detach().float().requires_grad_() for one in slices)
            gate, up = (x @ gate_up.T).chunk(2, -1)
            y = (functional.silu(gate) * up) @ down.T * weights[:, None]
            grads = torch.autograd.grad(y, (x, weights, gate_up, down), self.dy[tokens].float())
            exact["y"].index_add_(0, tokens, y.detach())
            exact["dx"].index_add_(0, tokens, grads[0])
            exact["weights"][tokens, places] = grads[1]
            for name, grad in zip(stacks, grads[2:], strict=True):
                exact[name][expert] = grad
        torch.backends.cuda.matmul.allow_tf32 = False
        return Reference(exact, self.unpatched_errors(exact))

    def unpatched_errors(self, exact: Results) -> dict[str, float]:
        return relative_errors(autograd_step(self.routed, self.routed, self.x, self.dy), exact)


class Floor(Contender):
    """The 9 products as batches of equal size, with nothing gathered, activated or combined."""

    def __init__(self, problem: MixtureProblem) -> None:
        self.problem, shape = problem, problem.mixture
        gate_up, down = (one.detach() for one in problem.routed.experts.parameters())
        sizes = shape.count, problem.tokens * shape.top_k // shape.count
        x, dy, y, dx = (down.new_empty(*sizes, shape.hidden).normal_() for _ in range(4))
        value, value_grad = (down.new_empty(*sizes, shape.intermediate).normal_() for _ in range(2))
        both = down.new_empty(*sizes, 2 * shape.intermediate)  # also stands in for its gradient
        self.products = [
            (x, gate_up.mT, both),
            (value, down.mT, y),
            (dy, down, value_grad),
            (dy.mT, value, torch.empty_like(down)),
            (both, gate_up, dx),
            (both.mT, x, torch.empty_like(gate_up)),
        ]

    def step(self) -> None:
        for left, right, out in self.products:
            torch.bmm(left, right, out=out)

    def admit(self, record: Measurement) -> None:
        self.step()


class Patched(Autograd):
    """The problem's experts after `tilemlp.patch` with these options."""

    def __init__(self, problem: MixtureProblem, checkpoint: bool, **options: Any) -> None:
        layer, experts = problem.routed, copy.copy(problem.routed.experts)  # the same weights
        self.report = tilemlp.patch(experts, **options)
        super().__init__(problem, lambda x: experts(x, layer.index, layer.weights), checkpoint)

    def admit(self, record: Measurement) -> None:
        self.problem.reference  # noqa: B018 (its peak comes before the results take memory)
        record.scratch = self.measure_scratch()
        if not self.report.calls[""]["generated"]:
            raise RuntimeError(f"it is not on the generated path: {self.report}")
        self._spoil_free_memory(record.scratch)
        first = self.step()
        record_errors(record, self.problem, first)
        require_right(record, self.problem)
        require_identical(first, self.step())

    def _spoil_free_memory(self, scratch: int) -> None:
        """Leaves PyTorch one free block, full of NaN, to cut the workspace and the results from."""
        tensors = [self.problem.x, self.problem.x, *self.problem.layer.parameters()]
        size = 2 * scratch + sum(tensor.nbytes for tensor in tensors)
        torch.cuda.empty_cache()
        torch.full([size], 0xFF, dtype=torch.uint8, device=self.problem.device)


def sonic(problem: MixtureProblem) -> Forward:
    """Its indices are made beforehand, in the form that it takes."""
    tuning.shorten_sonic()
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    layer, shape = problem.routed, problem.mixture
    chosen = layer.index.flatten().int()
    tokens = torch.arange(len(chosen), dtype=torch.int32, device=problem.device) // shape.top_k

    def forward(x: Tensor) -> Tensor:
        gate_up, down = (stack.permute(1, 2, 0) for stack in layer.experts.parameters())
        routing, weights = (layer.weights.flatten(), tokens, chosen), (gate_up, None, down, None)
        rest = shape.count, torch.cuda.current_stream().cuda_stream, ActivationType.SWIGLU
        return moe_general_routing_inputs(x, *routing, *weights, *rest, concat_layout=True)[0]

    return forward


RIVALS = {
    GROUPED: lambda problem: problem.routed,
    COMPILED: lambda problem: torch.compile(problem.routed, dynamic=False),
    SONIC: sonic,
}
_SKIPPED_BY = {COMPILED: "compile", SONIC: "quack"}


class Entries:
    """Enters contenders in a race of experts. Each method returns the contender's name."""

    def __init__(self, lineup: Lineup) -> None:
        assert isinstance(lineup.problem, MixtureProblem)
        self.race, self.skip, self.problem = lineup.race, lineup.skip, lineup.problem

    def floor(self) -> None:
        self.race.enter(results.FLOOR, partial(Floor, self.problem))

    def rival(self, kind: str, checkpoint: bool = False) -> str:
        name, problem = checkpointed(kind) if checkpoint else kind, self.problem
        if _SKIPPED_BY.get(kind) not in self.skip:
            self.race.enter(name, lambda: Autograd(problem, RIVALS[kind](problem), checkpoint))
        return name

    def ours(self, name: str, checkpoint: bool = False, **options: Any) -> str:
        name = checkpointed(name) if checkpoint else name
        self.race.enter(name, partial(Patched, self.problem, checkpoint, **options))
        return name
