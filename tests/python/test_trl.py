"""TRL's own trainers take the same steps with a patched model as with an unpatched one."""

import pytest
import tilemlp
import tokenizers
import torch
import transformers
from support import assert_same, paths_taken
from test_models import build

pytestmark = pytest.mark.host

STEPS = 3
WORDS = ["[PAD]", "[BOS]", "[EOS]", *(f"w{index}" for index in range(94))]


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[PAD]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def texts(*columns):
    import datasets

    def text(length):
        return "".join(f" {WORDS[index]}" for index in torch.randint(3, 97, (length,)))

    rows = [{column: text(5 + row % 4) for column in columns} for row in range(4 * STEPS)]
    return datasets.Dataset.from_list(rows)


def sft(trl, model, options, **parts):
    return trl.SFTTrainer(model, trl.SFTConfig(**options), train_dataset=texts("text"), **parts)


def dpo(trl, model, options, **parts):
    data = texts("prompt", "chosen", "rejected")
    return trl.DPOTrainer(model, args=trl.DPOConfig(**options), train_dataset=data, **parts)


def grpo(trl, model, options, **parts):
    def reward(completions, **_):
        return [float(sum(map(text.count, "123"))) for text in completions]

    config = trl.GRPOConfig(**options, num_generations=4, max_completion_length=6, beta=0.5)
    return trl.GRPOTrainer(model, reward, config, texts("prompt"), **parts)


def train(trainer_for, folder, adapted, patched):
    """The losses and gradient norms of each step, the trained weights, and the report."""
    trl = pytest.importorskip("trl")
    import peft

    transformers.set_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    report = tilemlp.patch(model, rows=16) if patched else None
    options = {
        "output_dir": folder / "run",
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "optim": "sgd",  # Adam would magnify the rounding of a gradient near zero
        "learning_rate": 0.05,
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    parts = {"processing_class": tokenizer(), "peft_config": adapters if adapted else None}
    trainer = trainer_for(trl, model, options, **parts)
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    figures = torch.tensor([[entry["loss"], entry["grad_norm"]] for entry in steps])
    weights = {name: one for name, one in trainer.model.named_parameters() if one.requires_grad}
    return figures, weights, report


@pytest.mark.parametrize("adapted", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("trainer_for", [sft, dpo, grpo])
def test_a_trainer_follows_the_unpatched_losses(trainer_for, adapted, tmp_path):
    build("llama").save_pretrained(tmp_path)  # the trainers load their reference from here
    figures, weights, report = train(trainer_for, tmp_path, adapted, patched=True)
    expected_figures, expected_weights, _ = train(trainer_for, tmp_path, adapted, patched=False)
    assert len(figures) == STEPS and figures[:, 1].min() > 1e-3
    torch.testing.assert_close(figures, expected_figures, rtol=1e-5, atol=1e-6)
    assert_same(weights, expected_weights)
    assert paths_taken(report) == {"generated"}
    assert all(sum(calls.values()) >= STEPS for calls in report.calls.values())
