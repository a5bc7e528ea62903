"""A pretrained model with fp32 master weights under bf16 autocast, and real text for it."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", type=Path, help="a file of prose, in UTF-8")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    add("--length", type=int, default=128, help="tokens per sequence")


def load_model(name: str) -> Any:
    from transformers import AutoModelForCausalLM

    attention = "eager" if DEVICE == "cpu" else "sdpa"  # eager is made of plain products
    model: Any = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation=attention
    )
    model.config.use_cache = False
    return model.to(DEVICE)


def load_sequences(options: argparse.Namespace, count: int) -> Tensor:
    """`count` pieces of the text that share no token, shuffled alike on every run."""
    from transformers import AutoTokenizer

    paragraphs = options.text.read_text(encoding="utf-8").split("\n\n")
    text = "\n".join(" ".join(one.split()) for one in paragraphs if one.strip())  # unwrapped
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < count * options.length:
        needed = count * options.length
        raise ValueError(f"{options.text} has {len(tokens)} tokens, but the run needs {needed}")
    pieces = tokens.unfold(0, options.length, options.length)
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))
    return pieces[order[:count]].to(DEVICE)


class _WideProducts(TorchDispatchMode):
    """bf16 products through sgemm. The arithmetic is the same, an fp32 sum rounded once, but
    PyTorch's own are up to 50 times as slow on a CPU without bf16 instructions."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and args[0].dtype == torch.bfloat16:
            return func(*(arg.float() for arg in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def fast_products() -> Iterator[None]:
    with _WideProducts() if DEVICE == "cpu" else contextlib.nullcontext():
        yield


def loss_of(model: Any, batch: Tensor) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(input_ids=batch, labels=batch).loss
