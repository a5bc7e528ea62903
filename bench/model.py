"""A whole Llama-3.2-1B-shaped model with each MLP: `python -m bench.model`, on a GPU.

A step is forward and backward of one sequence in bf16, with checkpointing. Its peak is that of
PyTorch's allocated bytes: weights and gradients are in it, and no optimizer. The model runs first
as transformers has it, and then with Liger's norm, rotary embedding and chunked loss.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import tilemlp
import torch
from liger_kernel import transformers as liger
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

from bench import rivals
from bench.model_race import timed_step
from bench.policy import parse_bytes
from bench.shapes import LLAMA_1B

GIB = 1 << 30
LENGTH_STEP = 1024
VOCABULARY = 128256


def build_model() -> Any:
    config = LlamaConfig(
        **vars(rivals.config_of(LLAMA_1B)),
        vocab_size=VOCABULARY,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def mlps_like(model: Any, kind: Callable[..., nn.Module]) -> list[nn.Module]:
    """An MLP of this class for each layer, over the model's one set of weights."""
    build = partial(kind, model.config)
    return [rivals.sharing_weights(layer.mlp, build) for layer in model.model.layers]


def patched(mlps: list[nn.Module]) -> list[nn.Module]:
    report = tilemlp.patch(nn.ModuleList(mlps))
    if len(report.generated) != len(mlps):
        raise RuntimeError(f"not every layer is on the generated path: {report}")
    return mlps


class Trainee:
    def __init__(self, model: Any, mlps: list[nn.Module]) -> None:
        self.model, self.mlps = model, mlps
        self.peaks: dict[int, int] = {}  # by length
        self.loss = self.grad_norm = 0.0

    def step(self, length: int) -> float:
        """Returns its seconds."""
        for layer, mlp in zip(self.model.model.layers, self.mlps, strict=True):
            layer.mlp = mlp
        torch.manual_seed(length)
        ids = torch.randint(VOCABULARY, [1, length], device=self.model.device)
        held = torch.cuda.memory_allocated()
        taken = timed_step(self.model, ids)
        self.peaks[length] = held + taken.peak
        self.loss, self.grad_norm = taken.loss, taken.grad_norm
        return taken.ms / 1e3

    def longest(self, cap: int) -> int:
        """A multiple of LENGTH_STEP that was seen to fit, where the next was seen not to.

        Long steps are slow and the peak is nearly linear in the length, hence a secant search.
        """
        while True:
            fits = max((length for length, peak in self.peaks.items() if peak <= cap), default=0)
            fails = min((length for length in self.peaks if length > fits), default=None)
            if fails is not None and fails <= fits + LENGTH_STEP:
                return fits
            guess = 2.0 * fits
            if len(self.peaks) > 1:
                first, second = sorted(self.peaks, key=lambda n: abs(self.peaks[n] - cap))[:2]
                slope = (self.peaks[second] - self.peaks[first]) / (second - first)
                if slope > 0:
                    guess = first + (cap - self.peaks[first]) / slope
            guess = min(guess, 2 * fits if fails is None else fails - LENGTH_STEP)
            self.step(max(int(guess) // LENGTH_STEP * LENGTH_STEP, fits + LENGTH_STEP))


def race(loss: str, trainees: dict[str, Trainee], tokens: int, rounds: int) -> None:
    """Prints a row for each. One more round comes first, to warm up."""
    times = [{name: one.step(tokens) for name, one in trainees.items()} for _ in range(1 + rounds)]
    for name, trainee in trainees.items():
        ms = 1e3 * statistics.median(one[name] for one in times[1:])
        cells = [loss, name, f"{ms:.0f}", f"{trainee.peaks[tokens] / GIB:.2f}"]
        cells += [f"{trainee.loss:.4f}", f"{trainee.grad_norm:.4f}"]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.model", description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384, help="of the timed steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cap", type=parse_bytes, default="8GiB", help="for the longest sequence")
    options = parser.parse_args()
    if options.rounds < 1 or options.tokens < 1 or options.tokens % LENGTH_STEP:
        parser.error(f"--rounds must be positive, and --tokens a multiple of {LENGTH_STEP}")
    if not torch.cuda.is_available():
        parser.exit(1, "bench: PyTorch sees no GPU\n")
    model = build_model()
    own = type(model.model.layers[0].mlp)
    ours = patched(mlps_like(model, own))

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.tokens} tokens")
    print("| loss | MLP | step, ms | peak, GiB | its value | gradient norm |\n" + "|---" * 6 + "|")
    stock = {"unpatched": Trainee(model, mlps_like(model, own)), "tilemlp": Trainee(model, ours)}
    race("stock", stock, options.tokens, options.rounds)

    liger.apply_liger_kernel_to_llama(model=model, swiglu=False)
    chunked = {
        "unpatched": Trainee(model, mlps_like(model, own)),
        "Liger untiled": Trainee(model, mlps_like(model, liger.LigerSwiGLUMLP)),
        "Liger tiled": Trainee(model, mlps_like(model, liger.LigerTiledSwiGLUMLP)),
        "tilemlp": Trainee(model, ours),
    }
    race("chunked", chunked, options.tokens, options.rounds)
    for name, trainee in chunked.items():
        longest = trainee.longest(options.cap)
        print(f"{name}: {longest:,} tokens fit in {options.cap / GIB:g} GiB", flush=True)


if __name__ == "__main__":
    main()
