"""Fine-tunes SmolLM2-135M with transformers' Trainer, on a CPU or a GPU, with tiled MLPs.

Tiling the MLPs lowers the peak only once nothing larger is left, so this example does three things.
Gradient checkpointing keeps one layer's activations at a time. On a GPU, Liger's chunked loss never
holds the logits of all tokens, which would otherwise set the peak. The largest tensors are then the
MLP's, and `tilemlp.patch` bounds those. Liger has no CPU kernels, so a CPU takes the stock loss.

pip install transformers accelerate liger-kernel
python finetune.py [--text FILE] [--length 8192] [--fp8] [--stock-loss] [--output FOLDER]
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import tilemlp
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    add("--text", type=Path, help="what to learn (default: Python's own language reference)")
    add("--length", type=int, default=256, help="tokens per sequence")
    add("--steps", type=int, default=10)
    add("--learning-rate", type=float, default=1e-4)
    add("--fp8", action="store_true", help="the MLPs' products in FP8; for a Hopper card")
    add("--stock-loss", action="store_true", help="do without Liger, and hold all the logits")
    add("--output", type=Path, help="where to save the model")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    report = tilemlp.patch(model, compute="fp8" if options.fp8 else None)

    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    sequences = [part for part in tokens.split(options.length) if len(part) > 1]
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            output_dir=scratch,
            max_steps=options.steps,
            learning_rate=options.learning_rate,
            per_device_train_batch_size=1,
            bf16=on_gpu or options.fp8,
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
