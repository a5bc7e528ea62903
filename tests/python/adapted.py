"""Small MLPs with PEFT's adapters and bitsandbytes' weights, and their exact twins."""

import copy

import torch
from support import DEVICE, Gated, error, with_lora
from torch import nn

# An update of about a seventh of the weight, where the default's exceeds the weight. Without
# autocast PEFT's thin products are fp32, so its error shrinks as the update grows. Ours does not.
MODEST = {"lora_alpha": 1}


def in_4_bits(linear, nested=True, storage=torch.uint8, **options):
    from bitsandbytes.nn import Linear4bit, Params4bit

    options = {"quant_type": "nf4", "quant_storage": storage} | options
    sizes = linear.in_features, linear.out_features
    layer = Linear4bit(*sizes, False, linear.weight.dtype, quant_storage=storage)
    weight = linear.weight.detach().cpu()
    layer.weight = Params4bit(weight, compress_statistics=nested, module=layer, **options)
    layer.bias = linear.bias
    return layer.to(DEVICE)


def quantised(model, **options):
    """In place, and marked as transformers would, so that PEFT picks its 4-bit layer."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, in_4_bits(child, **options))
    model.is_loaded_in_4bit = True
    return model


def widened(layer):
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def in_float64(model):
    """A copy, in which bitsandbytes' own widening stands for each 4-bit weight."""
    wide = copy.deepcopy(model)
    for parent in list(wide.modules()):
        for name, child in parent.named_children():
            if hasattr(child, "quant_state"):
                linear = nn.Linear(child.in_features, child.out_features, False)
                linear.weight = nn.Parameter(widened(child), requires_grad=False)
                linear.bias = child.bias
                setattr(parent, name, linear)
    return wide.double()


def with_fp32_adapters(model, **options):
    """As `get_peft_model` makes them."""
    with_lora(model, **options)
    for name, param in model.named_parameters():
        if "lora_" in name:
            param.data = param.data.float() + 1e-4 * torch.randn_like(param.data.float())
    return model


def qlora(dtype=torch.float32, **options):
    return with_fp32_adapters(quantised(Gated().to(dtype), **options), **MODEST)


def assert_as_exact_as_peft(actual, peft, exact):
    assert actual.keys() == peft.keys() == exact.keys()
    for name, tensor in peft.items():
        assert actual[name].dtype == tensor.dtype, name
        ours, theirs = error(actual[name], exact[name]), error(tensor, exact[name])
        assert ours <= 1.1 * theirs, f"{name}: {ours:.2e}, PEFT {theirs:.2e}"
