"""A frozen layer with PEFT's adapters, and the contenders that the LoRA suites share.

The adapters are fp32, as PEFT makes them, and every contender runs under bf16 autocast.
"""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from bitsandbytes import functional as bnb
from bitsandbytes.nn import Linear4bit, Params4bit
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from bench import results as names
from bench import rivals
from bench.lineup import Lineup
from bench.ours import Patched
from bench.problem import Problem, Reference, Results, autograd_step, relative_errors
from bench.results import Goal
from bench.shapes import Shape

RANK = 16

PEFT = "PEFT"
COMPILED_PEFT = "PEFT compiled"
AXOLOTL = "axolotl"
KEEP = "patched, keep all"


def add_adapters(model: nn.Module, targets: list[str] | str, rank: int, rate: float = 0) -> None:
    """B starts away from zero, as it is after the first step."""
    config = LoraConfig(
        r=rank, lora_alpha=rank, target_modules=targets, lora_dropout=rate, init_lora_weights=False
    )
    inject_adapter_in_model(config, model)
    for param in model.parameters():
        if param.requires_grad:
            param.data = param.data.float()


def in_bf16(forward: rivals.Forward, device: str) -> rivals.Forward:
    return torch.autocast(device, torch.bfloat16)(forward)


def quantised(linear: Any) -> Any:
    """In NF4 with double quantisation, as QLoRA has it."""
    sizes = linear.in_features, linear.out_features
    layer = Linear4bit(*sizes, False, linear.weight.dtype, quant_type="nf4", device="meta")
    layer.weight = Params4bit(linear.weight.detach(), quant_type="nf4", module=layer)
    return layer.to(linear.weight.device)


class Frozen(Problem):
    """The layer alone. Its variants share its data."""

    def __init__(self, shape: Shape, tokens: int, device: str) -> None:
        super().__init__(shape, tokens, device)
        self.layer.requires_grad_(False)
        self.exact_layer: nn.Module = self.layer
        torch.compiler.reset()

    def adapted(self, rank: int = RANK, rate: float = 0, nf4: bool = False) -> "Frozen":
        """The exact results have no dropout, so with it the errors measure its noise."""
        variant = copy.copy(self)
        vars(variant).pop("reference", None)
        variant.layer = copy.deepcopy(self.layer)
        exact = variant.exact_layer = copy.deepcopy(self.layer)
        for name in self.layer.projections if nf4 else ():
            packed = quantised(self.layer.get_submodule(name))
            setattr(variant.layer, name, packed)
            widened = bnb.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
            exact.get_parameter(f"{name}.weight").copy_(widened)
        variant.layer.__dict__["is_loaded_in_4bit"] = nf4  # by which PEFT picks its layer
        add_adapters(variant.layer, self.layer.projections, rank, rate)
        add_adapters(exact, self.layer.projections, rank)
        factors = {name: one for name, one in variant.layer.state_dict().items() if "lora_" in name}
        exact.load_state_dict(factors, strict=False)
        return variant

    @cached_property
    def reference(self) -> Reference:
        wide = copy.deepcopy(self.exact_layer).float()
        torch.backends.cuda.matmul.allow_tf32 = True  # as for the dense layer
        exact = autograd_step(wide, wide, self.x.float(), self.dy.float())
        torch.backends.cuda.matmul.allow_tf32 = False
        untiled = autograd_step(in_bf16(self.layer, self.device), self.layer, self.x, self.dy)
        return Reference(exact, relative_errors(untiled, exact))


class PatchedInBf16(Patched):
    def __init__(self, problem: Problem, checkpointed: bool, **options: Any) -> None:
        super().__init__(problem, checkpointed, **options)
        self.forward = in_bf16(self.forward, problem.device)


class PatchedWithDropout(PatchedInBf16):
    def step(self) -> Results:
        torch.cuda.manual_seed(0)  # so that two steps can be compared bit for bit
        return super().step()


def axolotl(problem: Problem) -> rivals.Forward:
    from axolotl.kernels.lora import apply_lora_mlp_swiglu

    def forward(x: Tensor) -> Tensor:
        return apply_lora_mlp_swiglu(problem.layer, x[None], inplace=False)[0]

    return forward


RIVALS: dict[str, Callable[[Problem], rivals.Forward]] = {
    PEFT: lambda problem: problem.layer,
    COMPILED_PEFT: lambda problem: torch.compile(problem.layer, dynamic=False, fullgraph=True),
    AXOLOTL: axolotl,
    names.LIGER: rivals.liger_tiled,
}


def enter_rival(
    lineup: Lineup, problem: Problem, rival: str, name: str = "", checkpointed: bool = False
) -> None:
    def build() -> rivals.Autograd:
        forward = in_bf16(RIVALS[rival](problem), problem.device)
        return rivals.Autograd(problem, forward, checkpointed)

    if rival != COMPILED_PEFT or "compile" not in lineup.skip:
        lineup.race.enter(name or rival, build)


def enter_ours(
    lineup: Lineup, problem: Problem, name: str, checkpointed: bool = False, **options: Any
) -> None:
    lineup.race.enter(name, partial(PatchedInBf16, problem, checkpointed, **options))


def enter_against_compiled(lineup: Lineup, rank: int) -> None:
    """Keeping all, we should be faster than compiled PEFT."""
    assert isinstance(lineup.problem, Frozen)
    problem = lineup.problem.adapted(rank)
    ours, theirs = (f"{name}, rank {rank}" for name in (KEEP, COMPILED_PEFT))
    enter_ours(lineup, problem, ours, keep="all")
    enter_rival(lineup, problem, COMPILED_PEFT, theirs)
    lineup.aim(Goal(ours, theirs, 1, None))
