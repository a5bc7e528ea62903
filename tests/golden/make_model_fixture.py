"""Usage: make_model_fixture.py FOLDER

Writes a fixture from one trained layer of SmolLM2-135M, which it downloads: the layer's weights,
and the x and dy that reach it when the model is trained on the opening of this project's manual.
"""

import sys
from pathlib import Path

import torch
from make_fixtures import INPUTS, write_fixture
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, LAYER, TOKENS = "HuggingFaceTB/SmolLM2-135M", 15, 512
TEXT = Path(__file__).parents[2] / "docs" / "testing.md"
WEIGHTS = ["gate", "up", "down"]


def capture_inputs(model, mlp):
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text(), return_tensors="pt")
    ids = tokens.input_ids[:, :TOKENS]
    seen = {}

    def remember(_module, args, y):
        seen["x"], seen["y"] = args[0], y.requires_grad_()

    with mlp.register_forward_hook(remember):
        loss = model.requires_grad_(False)(ids, labels=ids).loss
    (dy,) = torch.autograd.grad(loss, seen["y"])
    inputs = {name: getattr(mlp, f"{name}_proj").weight for name in WEIGHTS}
    inputs |= {"x": seen["x"][0], "dy": dy[0]}
    return {name: tensor.detach().bfloat16() for name, tensor in inputs.items()}


def main(folder):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    mlp = model.model.layers[LAYER].mlp
    inputs = capture_inputs(model, mlp)

    def forward(tensors):
        weights = {f"{name}_proj.weight": tensors[name] for name in WEIGHTS}
        return torch.func.functional_call(mlp, weights, tensors["x"])

    write_fixture(folder / "smollm2_135m.txt", forward, inputs, seed=0)
    stored = (inputs[name].view(torch.int16).numpy().tobytes() for name in INPUTS if name in inputs)
    (folder / "smollm2_135m.bin").write_bytes(b"".join(stored))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
