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

    @property
    def rows_per_token(self) -> int:
        return 1

    def in_fp8(self) -> "Shape":
        return replace(self, name=f"{self.name}_fp8", compute="fp8")

    def spec(self) -> str:
        lines = (
            f"  {key} = {str(value).lower() if isinstance(value, bool) else repr(value)},\n"
            for key, value in vars(self).items()
        )
        return "return {\n" + "".join(lines) + "}\n"


@dataclass(frozen=True, kw_only=True)
class Mixture(Shape):
    """Routed experts, each of which has this shape."""

    count: int
    top_k: int
    is_uneven: bool = False

    @property
    def rows_per_token(self) -> int:
        return self.top_k


LLAMA_8B = Shape("llama3_8b", 4096, 14336)
LLAMA_1B = Shape("llama3_2_1b", 2048, 8192)
QWEN = Shape("qwen2_5_0_5b", 896, 4864)
GPT2 = Shape("gpt2", 768, 3072, "gelu_tanh", gated=False, bias=True)
SMOLLM = Shape("smollm2_135m", 576, 1536)
GEMMA_2B = Shape("gemma2_2b", 2304, 9216, "gelu_tanh")
LLAMA_13B = Shape("llama2_13b", 5120, 13824)
LLAMA_70B = Shape("llama3_70b", 8192, 28672)

QWEN3_MOE = Mixture("qwen3_30b_a3b", 2048, 768, count=128, top_k=8)
QWEN3_MOE_UNEVEN = replace(QWEN3_MOE, name="qwen3_30b_a3b_uneven", is_uneven=True)
SQUARE_MOE = Mixture("square_4_of_32", 2880, 2880, count=32, top_k=4)  # gpt-oss-20b's sizes
MIXTRAL = Mixture("mixtral_8x7b", 4096, 14336, count=8, top_k=2)
QWEN3_NEXT = Mixture("qwen3_next_80b", 2048, 512, count=512, top_k=10)
