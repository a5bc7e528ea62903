"""The suites. A suite is a set of races, one for each of its cases.

To add one, give it a line in SUITES and a module of the same name in this folder. The module's
`enter(lineup)` names the contenders of one race and their goals. A module whose layer is not the
plain dense one also defines `make_problem(shape, tokens, device)`. Modules are imported only when
they run, so that listing suites and generating bundles need no PyTorch.
"""

from dataclasses import dataclass, replace

from bench import shapes
from bench.shapes import GPT2, LLAMA_1B, LLAMA_8B, QWEN, Shape

Cases = list[tuple[Shape, int]]  # layers, with their token counts


@dataclass(frozen=True)
class Suite:
    about: str
    cases: Cases
    computes: tuple[str, ...] = ("dtype",)  # a race gets one bundle for each
    target: str = "cuda"
    by_default: bool = True

    def bundles(self, shape: Shape) -> list[Shape]:
        return [shape.in_fp8() if compute == "fp8" else shape for compute in self.computes]


_HEADLINE = [(LLAMA_8B, 32768), (LLAMA_1B, 32768), (QWEN, 131072)]

# Short, awkward and very long contexts, on shapes that no kernel was tuned for.
_CLIFFS = [
    (shape, tokens)
    for tokens in (2048, 30011, 262144)
    for shape in (GPT2, shapes.GEMMA_2B, shapes.LLAMA_13B, shapes.LLAMA_70B)
]

_LORA_SIZES = [(LLAMA_8B, 2048), (LLAMA_1B, 32768), (QWEN, 32768)]

_EXPERTS: Cases = [
    (shapes.QWEN3_MOE, 32768),
    (shapes.QWEN3_MOE_UNEVEN, 32768),
    (shapes.SQUARE_MOE, 32768),
    (shapes.QWEN3_MOE, 4096),
]
_EXPERTS_CLIFFS: Cases = [(shapes.QWEN3_NEXT, 32768), (shapes.MIXTRAL, 32768)]

_CPU = [
    (replace(shape, dtype="fp32"), tokens)
    for shape, tokens in ((shapes.SMOLLM, 4096), (GPT2, 2048), (LLAMA_1B, 512))
]

SUITES = {
    "headline": Suite("every peer, on three shapes", _HEADLINE, ("dtype", "fp8")),
    "tenfold": Suite("ours at ten times the tokens", _HEADLINE[:1]),
    "cliffs": Suite("ours in a tiled peer's scratch, on twelve other sizes", _CLIFFS),
    "close": Suite(
        "the races that we lose or barely win",
        [*_HEADLINE, (GPT2, 65536), (GPT2, 4096), (LLAMA_1B, 1024)],
    ),
    "fp8": Suite(
        "our FP8 step beside our bf16 step, the untiled layers and the bare FP8 products",
        [(shape, 32768) for shape, _ in _HEADLINE],
        ("dtype", "fp8"),
    ),
    "binding": Suite("`patch` beside the C API", _HEADLINE[:1], by_default=False),
    "lora": Suite("`patch` with adapters, beside every peer", _HEADLINE[:1], (), by_default=False),
    "lora_ranks": Suite("adapters of other ranks", _HEADLINE[:1], (), by_default=False),
    "lora_sizes": Suite("adapters on other sizes", _LORA_SIZES, (), by_default=False),
    "experts": Suite("routed experts beside their peers", _EXPERTS, (), by_default=False),
    "experts_cliffs": Suite(
        "512 narrow experts, and 8 wide", _EXPERTS_CLIFFS, (), by_default=False
    ),
    "experts_tenfold": Suite("experts at ten times the tokens", _EXPERTS[:1], (), by_default=False),
    "tune": Suite("ours beside the bare products", _HEADLINE, by_default=False),
    "batches": Suite(
        "a carry that lasts the step, and planning",
        [*_HEADLINE[:2], (LLAMA_8B, 8192)],
        by_default=False,
    ),
    "cpu": Suite("fp32 beside its sgemm calls", _CPU, target="cpu"),
}


def shapes_of(target: str) -> dict[str, Shape]:
    suites = (suite for suite in SUITES.values() if suite.target == target)
    return {shape.name: shape for suite in suites for shape, _ in suite.cases}
