"""Fine-tunes SmolLM2-135M with transformers' Trainer, on a CPU or a GPU, with tiled MLPs.

Tiling the MLPs lowers the peak only once nothing larger is left, so this example does three things.
Gradient checkpointing keeps one layer's activations at a time. On a GPU, Liger's chunked loss never
holds the logits of all tokens, which would otherwise set the peak. The largest tensors are then the
MLP's, and `tilemlp.patch` bounds those. Liger has no CPU kernels, so a CPU takes the stock loss.

With `--lora RANK` it trains only an adapter on each linear layer. `--nf4` also holds the frozen
weights in 4 bits, which is QLoRA. `patch` is called just the same.

pip install transformers accelerate liger-kernel peft bitsandbytes
python finetune.py [--text FILE] [--length 8192] [--lora 16 [--nf4]] [--fp8] [--output FOLDER]
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tilemlp
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    add("--text", type=Path, help="what to learn (default: Python's own language reference)")
    add("--length", type=int, default=256, help="tokens per sequence")
    add("--steps", type=int, default=10)
    add("--learning-rate", type=float, default=1e-4)
    add("--lora", type=int, metavar="RANK", help="train adapters, and freeze the rest")
    add("--nf4", action="store_true", help="with --lora: the frozen weights in 4 bits")
    add("--fp8", action="store_true", help="the MLPs' products in FP8; for a Hopper card")
    add("--stock-loss", action="store_true", help="do without Liger, and hold all the logits")
    add("--output", type=Path, help="where to save the model, or its adapters")
    options = parser.parse_args()
    if options.lora is not None and options.lora < 1:
        parser.error("--lora needs a rank of 1 or more")
    if options.nf4 and not options.lora:
        parser.error("--nf4 freezes the weights, so it needs --lora")
    return options


def load_with_adapters(name: str, rank: int, in_nf4: bool, dtype: torch.dtype) -> Any:
    """The frozen weights need no fp32 copy. PEFT makes the adapters fp32."""
    from peft import LoraConfig, get_peft_model

    settings: dict[str, Any] = {"dtype": dtype}
    if in_nf4:
        settings["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",  # the default, fp4, has no kernels
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        lora_dropout=0.05,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    return get_peft_model(AutoModelForCausalLM.from_pretrained(name, **settings), config)


def main() -> None:
    options = parse_options()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    on_gpu = torch.cuda.is_available()
    in_bf16 = on_gpu or options.fp8
    if options.lora:
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        model = load_with_adapters(options.model, options.lora, options.nf4, dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    report = tilemlp.patch(model, compute="fp8" if options.fp8 else None)

    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    sequences = [part for part in tokens.split(options.length) if len(part) > 1]
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            output_dir=scratch,
            max_steps=options.steps,
            learning_rate=options.learning_rate,
            per_device_train_batch_size=1,
            bf16=in_bf16,
            use_cpu=not on_gpu,
            dataloader_pin_memory=on_gpu,
            gradient_checkpointing=True,
            # The kind whose replay skips the MLP.
            gradient_checkpointing_kwargs={"use_reentrant": False},
            use_liger_kernel=on_gpu and not options.stock_loss,
            # Liger's MLP would replace ours.
            liger_kernel_config={"swiglu": False, "geglu": False},
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        dataset = [{"input_ids": part, "labels": part} for part in sequences]
        trainer = Trainer(model, arguments, train_dataset=dataset)
        trainer.train()
    if options.output:
        trainer.save_model(str(options.output))
        tokenizer.save_pretrained(options.output)

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}\n{report}")
    if on_gpu:
        print(f"peak: {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
