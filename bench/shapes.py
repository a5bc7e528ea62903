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
GEMMA_2B = Shape("gemma2_2b", 2304, 9216, "gelu_tanh")
LLAMA_13B = Shape("llama2_13b", 5120, 13824)
LLAMA_70B = Shape("llama3_70b", 8192, 28672)
