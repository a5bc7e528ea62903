"""What PyTorch adds to the C API, and LoRA beside Liger: `python -m bench.binding`, on a GPU."""

import argparse
import copy
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import tilemlp
import torch
from tilemlp._building import cache
from tilemlp._paths import kernels
from torch import nn

from bench import report, rivals
from bench.contender import record_errors, require_right
from bench.ours import Bundle
from bench.policy import Policy
from bench.problem import DTYPES, Layer, Problem, Reference, autograd_step, relative_errors
from bench.race import Race
from bench.results import LIGER, UNTILED, Heat, Measurement, checkpointed
from bench.shapes import LLAMA_8B, Shape
from bench.suites import Build

C_API, PATCHED = "C API", "patched"
LORA_RANK = 16
PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]


def start_compiling(shape: Shape) -> Future[Path]:
    """The library that `patch` will ask for, built while the rivals are imported."""
    if not torch.cuda.is_available():
        sys.exit("bench: PyTorch sees no GPU")
    form = kernels.Form(shape.activation, "separate", "out_in", DTYPES[shape.dtype])
    spec = kernels.Layer(form, shape.hidden, shape.intermediate, shape.bias).spec()
    return ThreadPoolExecutor().submit(cache.library_for, spec, torch.cuda.get_device_capability())


class LoraProblem(Problem):
    """PEFT's default: fp32 adapters on a frozen base."""

    def __init__(self, shape: Shape, tokens: int, device: str) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        super().__init__(shape, tokens, device)
        config = LoraConfig(r=LORA_RANK, target_modules=PROJECTIONS, init_lora_weights=False)
        inject_adapter_in_model(config, self.layer)
        for param in self.layer.parameters():
            if param.requires_grad:
                param.data = param.data.float()

    @cached_property
    def reference(self) -> Reference:
        wide = copy.deepcopy(self.layer).float()
        exact = autograd_step(wide, wide, self.x.float(), self.dy.float())
        untiled = autograd_step(self.layer, self.layer, self.x, self.dy)
        return Reference(exact, relative_errors(untiled, exact))


def sharing_projections(problem: Problem, module: nn.Module) -> nn.Module:
    for name in PROJECTIONS:
        setattr(module, name, problem.layer.get_submodule(name))
    return module


class Ours(rivals.Autograd):
    def __init__(self, problem: Problem, path: str, checkpoint: bool = False) -> None:
        with torch.device("meta"):
            layer = sharing_projections(problem, Layer(problem.shape))
        self.path, self.report = path, tilemlp.patch(layer)
        super().__init__(problem, layer, checkpoint)

    def admit(self, record: Measurement) -> None:
        self.problem.reference  # noqa: B018 (its peak comes before the results take memory)
        record_errors(record, self.problem, self.step())
        require_right(record, self.problem)
        if not self.report.calls[""][self.path]:
            raise RuntimeError(f"it is not on the {self.path} path: {self.report}")
        record.scratch = self.measure_scratch()


def liger_tiled(problem: Problem, checkpoint: bool) -> rivals.Autograd:
    from liger_kernel.transformers import LigerTiledSwiGLUMLP

    with torch.device("meta"):
        layer = LigerTiledSwiGLUMLP(rivals.config_of(problem.shape))
    return rivals.Autograd(problem, sharing_projections(problem, layer), checkpoint)


def lora_race(tokens: int) -> Race:
    problem = LoraProblem(LLAMA_8B, tokens, "cuda")
    race = Race(f"LoRA of rank {LORA_RANK}", problem)
    race.enter(UNTILED, partial(rivals.Autograd, problem, problem.layer))
    for name, checkpoint in ((str, False), (checkpointed, True)):
        race.enter(name(LIGER), partial(liger_tiled, problem, checkpoint))
        race.enter(name(PATCHED), partial(Ours, problem, "generic", checkpoint))
    return race


def overhead_race(tokens: int, library: Future[Path]) -> Race:
    problem = Problem(LLAMA_8B, tokens, "cuda")
    race = Race("the binding", problem)
    race.enter(C_API, lambda: Bundle(problem, Build(C_API, library).context(), Policy()))
    race.enter(PATCHED, partial(Ours, problem, "generated"))
    race.enter(checkpointed(PATCHED), partial(Ours, problem, "generated", True))
    return race


def show(heat: Heat, goals: list[tuple[str, str, float]]) -> None:
    """Each goal is a limit on the time of one contender over another's."""
    print(f"\n{heat.suite}: {heat.title}\n{report.heat_table(heat)}")
    for ours, other, limit in goals:
        ours_ms, other_ms = heat.entries[ours].ms, heat.entries[other].ms
        if ours_ms and other_ms:
            verdict = "met   " if ours_ms / other_ms <= limit else "MISSED"
            print(f"  {verdict} time {ours_ms / other_ms:5.3f} <= {limit:4.2f}  {ours} / {other}")
    sys.stdout.flush()


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m bench.binding", description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=15, help="LoRA takes a fifth as many")
    options = parser.parse_args()
    library = start_compiling(LLAMA_8B)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)

    race = lora_race(options.tokens)
    race.run(max(1, options.rounds // 5))
    lora = race.heat
    show(lora, [(PATCHED, LIGER, 1), (checkpointed(PATCHED), checkpointed(LIGER), 1)])
    del race
    race = overhead_race(options.tokens, library)
    race.run(options.rounds)
    show(race.heat, [(PATCHED, C_API, 1.02), (checkpointed(PATCHED), PATCHED, 1.02)])
    return not any(entry.failure for heat in (lora, race.heat) for entry in heat.entries.values())


if __name__ == "__main__":
    sys.exit(not main())
