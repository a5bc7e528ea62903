"""A whole Llama-3.2-1B-shaped model with each MLP: `python -m bench.model`, on a GPU.

A step is forward and backward of one sequence in bf16, with checkpointing and a chunked loss. Its
peak is that of PyTorch's allocated bytes: weights and gradients are in it, and no optimizer.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import tilemlp
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from bench import rivals
from bench.binding import PROJECTIONS, start_compiling
from bench.policy import parse_bytes
from bench.shapes import LLAMA_1B

GIB = 1 << 30
LOSS_ROWS = 512
LENGTH_STEP = 1024
VOCABULARY = 128256


def build_model() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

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


def variants(model: Any) -> dict[str, list[nn.Module]]:
    """Each contender's MLPs, all over the model's one set of weights."""
    from liger_kernel.transformers import LigerTiledSwiGLUMLP

    own = [layer.mlp for layer in model.model.layers]

    def over_own_weights(kind: Callable[[Any], nn.Module]) -> list[nn.Module]:
        with torch.device("meta"):
            mlps = [kind(model.config) for _ in own]
        for mlp, source in zip(mlps, own, strict=True):
            for name in PROJECTIONS:
                setattr(mlp, name, getattr(source, name))
        return mlps

    ours = over_own_weights(type(own[0]))
    report = tilemlp.patch(nn.ModuleList(ours))
    if len(report.generated) != len(own):
        raise RuntimeError(f"not every layer is on the generated path: {report}")
    return {"unpatched": own, "Liger tiled": over_own_weights(LigerTiledSwiGLUMLP), "tilemlp": ours}


class Trainee:
    def __init__(self, model: Any, mlps: list[nn.Module]) -> None:
        self.model, self.mlps = model, mlps
        self.peaks: dict[int, int] = {}  # by length
        self.loss = self.grad_norm = 0.0

    def _chunk_loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.model.lm_head(hidden).float(), labels, reduction="sum")

    def step(self, length: int) -> float:
        """Returns its seconds."""
        for layer, mlp in zip(self.model.model.layers, self.mlps, strict=True):
            layer.mlp = mlp
        torch.manual_seed(length)
        ids = torch.randint(VOCABULARY, [length + 1], device=self.model.device)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        hidden = self.model.model(ids[None, :-1], use_cache=False).last_hidden_state[0]
        chunks = zip(hidden.split(LOSS_ROWS), ids[1:].split(LOSS_ROWS), strict=True)
        losses = [checkpoint(self._chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]
        del hidden, chunks
        loss = torch.stack(losses).sum() / length
        loss.backward()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        self.peaks[length] = torch.cuda.max_memory_allocated()
        grads = [param.grad.norm(dtype=torch.float32) for param in self.model.parameters()]
        self.loss, self.grad_norm = loss.item(), torch.stack(grads).norm().item()
        self.model.zero_grad()
        return seconds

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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.model", description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384, help="of the timed steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cap", type=parse_bytes, default="8GiB", help="for the longest sequence")
    options = parser.parse_args()
    if options.rounds < 1 or options.tokens < 1 or options.tokens % LENGTH_STEP:
        parser.error(f"--rounds must be positive, and --tokens a multiple of {LENGTH_STEP}")
    start_compiling(LLAMA_1B)
    model = build_model()
    trainees = {name: Trainee(model, mlps) for name, mlps in variants(model).items()}

    # The first round only warms up.
    rounds = [
        {name: trainee.step(options.tokens) for name, trainee in trainees.items()}
        for _ in range(1 + options.rounds)
    ]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.tokens} tokens")
    longest = f"longest in {options.cap / GIB:g} GiB"
    print(f"| MLP | step, ms | peak, GiB | loss | gradient norm | {longest} |")
    print("|---|---|---|---|---|---|")
    for name, trainee in trainees.items():
        ms = 1e3 * statistics.median(one[name] for one in rounds[1:])
        cells = [name, f"{ms:.0f}", f"{trainee.peaks[options.tokens] / GIB:.2f}"]
        cells += [f"{trainee.loss:.4f}", f"{trainee.grad_norm:.4f}"]
        print("|", " | ".join(cells), "| ", end="", flush=True)
        print(f"{trainee.longest(options.cap):,} |", flush=True)
    for name, trainee in trainees.items():
        peaks = (f"{length}: {peak / GIB:.2f}" for length, peak in sorted(trainee.peaks.items()))
        print(f"{name}, GiB by length: {', '.join(peaks)}")


if __name__ == "__main__":
    main()
