"""The layers that are measured."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    intermediate: int
    activation: str = "silu"
    gated: bool = True
    bias: bool = False
    dtype: str = "bf16"
    compute: str = "dtype"

    def in_fp8(self) -> "Shape":
        return replace(self, name=f"{self.name}_fp8", compute="fp8")

    def spec(self) -> str:
        lines = (
            f"  {key} = {str(value).lower() if isinstance(value, bool) else repr(value)},\n"
            for key, value in vars(self).items()
        )
        return "return {\n" + "".join(lines) + "}\n"


LLAMA_8B = Shape("llama3_8b", 4096, 14336)
LLAMA_1B = Shape("llama3_2_1b", 2048, 8192)
QWEN = Shape("qwen2_5_0_5b", 896, 4864)
GPT2 = Shape("gpt2", 768, 3072, "gelu_tanh", gated=False, bias=True)
SMOLLM = Shape("smollm2_135m", 576, 1536)

Cases = list[tuple[Shape, int]]  # with their token counts

HEADLINE: Cases = [(LLAMA_8B, 32768), (LLAMA_1B, 32768), (QWEN, 131072)]

FP8: Cases = [(shape, 32768) for shape, _ in HEADLINE]

# Short, awkward and very long contexts, on shapes that no kernel was tuned for.
CLIFFS: Cases = [
    (shape, tokens)
    for tokens in (2048, 30011, 262144)
    for shape in (
        GPT2,
        Shape("gemma2_2b", 2304, 9216, "gelu_tanh"),
        Shape("llama2_13b", 5120, 13824),
        Shape("llama3_70b", 8192, 28672),
    )
]

CPU: Cases = [
    (replace(shape, dtype="fp32"), tokens)
    for shape, tokens in ((SMOLLM, 4096), (GPT2, 2048), (LLAMA_1B, 512))
]

BY_TARGET = {
    "cuda": {shape.name: shape for shape, _ in HEADLINE + CLIFFS},
    "cpu": {shape.name: shape for shape, _ in CPU},
}

SUITE_CASES = {
    "headline": HEADLINE,
    "tenfold": HEADLINE[:1],
    "cliffs": CLIFFS,
    "tune": HEADLINE,
    "fp8": FP8,
    "cpu": CPU,
}


def target_of(suite: str) -> str:
    return "cpu" if suite == "cpu" else "cuda"


def bundles_of(suite: str, shape: Shape) -> list[Shape]:
    return [shape, shape.in_fp8()] if suite == "fp8" else [shape]
