"""Our layer: a bundle through the C API, and a model through `tilemlp.patch`."""

from functools import cached_property
from typing import Any

import tilemlp
import torch
from tilemlp import _capi as capi
from torch import Tensor

from bench import rivals
from bench.contender import Contender, record_errors, require_identical, require_right
from bench.policy import Policy
from bench.problem import Layer, Problem
from bench.results import Measurement

PARAMS = {
    "gate_proj.weight": capi.Param.GATE,
    "up_proj.weight": capi.Param.UP,
    "down_proj.weight": capi.Param.DOWN,
    "gate_proj.bias": capi.Param.GATE_BIAS,
    "up_proj.bias": capi.Param.UP_BIAS,
    "down_proj.bias": capi.Param.DOWN_BIAS,
}


def plan_options(problem: Problem, policy: Policy) -> capi.PlanOptions:
    tile = capi.TilePolicy(capi.TileKind.AUTO)
    for kind in (capi.TileKind.BUDGET, capi.TileKind.ROWS, capi.TileKind.COUNT):
        if value := getattr(policy, kind.name.lower()):
            tile = capi.TilePolicy(kind, value)
    dtype = capi.Dtype[problem.shape.dtype.upper()]
    options = capi.PlanOptions(
        tokens=problem.tokens,
        tile=tile,
        block=policy.block,
        keep=policy.keep or capi.KEEP_NONE,
        dx=dtype,
        path=capi.Path[policy.path.upper()],
    )
    for name, _ in problem.layer.named_parameters():
        options.grads[PARAMS[name]] = dtype
    return options


def describe(info: capi.PlanInfo) -> str:
    words = [capi.Path(info.path).name.lower(), f"fwd {info.forward_rows}"]
    words.append(f"bwd {info.tiles}x{info.rows}")
    if info.blocks > 1:
        words.append(f"{'outer' if info.blocks_outer else 'inner'} {info.blocks}x{info.block}")
    words.append(f"sum {info.sum_bytes}B")
    if info.kept_rows:
        words.append(f"kept {info.kept_rows}")
    return " ".join(words)


class Bundle(Contender):
    def __init__(
        self, problem: Problem, context: capi.Context, policy: Policy, checked: bool = True
    ) -> None:
        self.problem, self.checked = problem, checked
        self.plan = capi.Plan(context, plan_options(problem, policy))
        self.info = self.plan.info
        self.key = (context, problem, describe(self.info), self.info.workspace_bytes)

    @cached_property
    def scratch(self) -> list[Tensor]:
        sizes = (self.info.workspace_bytes, self.info.saved_bytes)
        return [torch.empty(size, dtype=torch.uint8, device=self.problem.device) for size in sizes]

    @cached_property
    def args(self) -> capi.Args:
        problem, (workspace, saved) = self.problem, self.scratch
        args = capi.Args(
            x=problem.x.data_ptr(),
            y=problem.outputs["y"].data_ptr(),
            dy=problem.dy.data_ptr(),
            dx=problem.outputs["dx"].data_ptr(),
            workspace=workspace.data_ptr(),
            workspace_bytes=workspace.numel(),
            saved=saved.data_ptr(),
            saved_bytes=saved.numel(),
            stream=torch.cuda.current_stream().cuda_stream if problem.x.is_cuda else None,
        )
        for name, weight in problem.layer.named_parameters():
            args.weights[PARAMS[name]] = weight.data_ptr()
            args.grads[PARAMS[name]] = problem.outputs[name].data_ptr()
        return args

    def step(self) -> None:
        self.plan.forward(self.args)
        self.plan.backward(self.args)

    def _step_from(self, byte: int) -> None:
        for buffer in (*self.scratch, *self.problem.outputs.values()):
            buffer.view(torch.uint8).fill_(byte)
        self.step()

    def admit(self, record: Measurement) -> None:
        record.plan = describe(self.info)
        record.scratch = self.info.workspace_bytes + self.info.saved_bytes
        if not self.checked:
            self.step()
            return
        self.problem.reference  # noqa: B018 (its peak comes before the outputs take memory)
        self._step_from(0xFF)  # NaN in every type
        record_errors(record, self.problem, self.problem.outputs)
        require_right(record, self.problem)
        first = {name: tensor.clone() for name, tensor in self.problem.outputs.items()}
        self._step_from(0)
        require_identical(first, self.problem.outputs)


class Fp8Bundle(Bundle):
    def admit(self, record: Measurement) -> None:
        record.fp8 = True
        super().admit(record)


class Patched(rivals.Autograd):
    """The problem's layer after `tilemlp.patch` with these options. It has to run on `path`."""

    def __init__(
        self, problem: Problem, checkpointed: bool, path: str = "generated", **options: Any
    ) -> None:
        layer = rivals.sharing_weights(problem.layer, lambda: Layer(problem.shape))
        self.report = tilemlp.patch(layer, **options)
        self.path, self.fp8 = path, options.get("compute") == "fp8"
        super().__init__(problem, layer, checkpointed)

    def admit(self, record: Measurement) -> None:
        record.fp8 = self.fp8
        self.problem.reference  # noqa: B018 (its peak comes before the results take memory)
        # The binding may keep its workspace between calls, so count from before its first one.
        record.scratch = self.measure_scratch()
        if not self.report.calls[""][self.path]:
            raise RuntimeError(f"it is not on the {self.path} path: {self.report}")
        first = self.step()
        record_errors(record, self.problem, first)
        require_right(record, self.problem)
        require_identical(first, self.step())
