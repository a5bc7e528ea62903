"""The C runtime's FP8 against PyTorch's: the conversions, and the bytes of a gathered weight.

With `--device cuda` the same headers are compiled by nvcc and run on the GPU.
"""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE
from tilemlp._gathering import fp8

HERE = Path(__file__).resolve().parent
RUNTIME = HERE.parents[1] / "runtime"
INCLUDES = ("runtime", "runtime/include", "templates", "templates/common", "templates/fp8")
FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
DTYPES = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}

pytestmark = pytest.mark.xdist_group("conversions")
each_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """Calls a function of conversions.c, with tensors as pointers and numbers as int64_t."""
    if DEVICE == "cuda":
        nvcc = shutil.which("nvcc") or f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"
        card = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
        command = [nvcc, "-std=c++17", card, "-Xcompiler=-fPIC", "-x", "cu"]
        command.append(RUNTIME / "ranks/quantize/coders_cuda.cu")
    else:
        command = ["cc", "-std=c11", "-fPIC", RUNTIME / "ranks/quantize/coders_cpu.c"]
    path = tmp_path_factory.mktemp("conversions") / "conversions.so"
    command += [HERE / "conversions.c", "-O3", "-shared", "-o", path, "-lm"]
    command += [f"-I{HERE.parents[1] / folder}" for folder in INCLUDES]
    subprocess.run(command, check=True)
    library = ctypes.CDLL(str(path))

    def run(name, *arguments):
        function = getattr(library, name)
        function.restype = ctypes.c_char_p
        words = [one.data_ptr() if torch.is_tensor(one) else one for one in arguments]
        assert function(*map(ctypes.c_int64, words)) is None

    return run


def narrow(call, name, values):
    codes = torch.empty(values.shape, dtype=torch.uint8, device=DEVICE)
    call("narrow", name == "e5m2", values.float().to(DEVICE), codes, values.numel())
    return codes.cpu()


def all_values(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()


@each_format
def test_all_256_codes_widen_as_in_pytorch(call, name):
    codes = torch.arange(256).to(torch.uint8)
    values = torch.empty(256, device=DEVICE)
    call("widen", name == "e5m2", codes.to(DEVICE), values, 256)
    values, expected = values.cpu(), codes.view(FORMATS[name]).float()
    numbers = ~expected.isnan()
    assert torch.equal(values.isnan(), ~numbers)
    assert torch.equal(values[numbers].view(torch.int32), expected[numbers].view(torch.int32))
    assert torch.equal(narrow(call, name, values)[numbers], codes[numbers])


@each_format
@pytest.mark.parametrize("source", ["bf16", "fp16", "fp32 beside each tie"])
def test_every_value_in_range_rounds_as_in_pytorch(call, name, source):
    values = all_values(torch.float16 if source == "fp16" else torch.bfloat16)
    if source == "fp32 beside each tie":
        values = torch.cat([values.nextafter(2 * values), values.nextafter(values / 2)])
    values = values[values.abs() <= torch.finfo(FORMATS[name]).max]
    assert len(values) > 30_000
    assert torch.equal(narrow(call, name, values), values.to(FORMATS[name]).view(torch.uint8))


@each_format
def test_finite_values_saturate(call, name):
    largest = torch.finfo(FORMATS[name]).max
    values = torch.cat([all_values(torch.bfloat16), torch.tensor([torch.finfo().max])])
    values = values[values.isfinite() & (values.abs() > largest)]
    assert len(values) > 28_000
    rounded = narrow(call, name, values).view(FORMATS[name]).float()
    assert torch.equal(rounded, largest * values.sign())


@each_format
def test_non_finite_values_stay_so(call, name):
    values = all_values(torch.bfloat16)
    values = values[~values.isfinite()]
    rounded = narrow(call, name, values).view(FORMATS[name]).float()
    expected = values if name == "e5m2" else torch.full_like(values, torch.nan)
    torch.testing.assert_close(rounded, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("odd", [0.0, 3e4, torch.inf, torch.nan])
@pytest.mark.parametrize("cols", [75, 256])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["fp8", "mxfp8 by rows", "mxfp8 by columns"])
def test_the_c_gather_has_the_bytes_of_the_fsdp2_one(call, monkeypatch, layout, dtype, cols, odd):
    monkeypatch.setattr(fp8.dist, "all_reduce", lambda *_: None)
    monkeypatch.setattr(fp8.dist, "all_gather_into_tensor", lambda to, own, _: to.copy_(own))
    weight = (torch.randn(64, cols) * 2.0 ** torch.randint(-20, 3, (64, cols))).to(dtype)
    weight[:32, :32] = 0
    weight[40, -1] = odd

    def turn(matrix):
        return matrix.T.contiguous() if layout == "mxfp8 by columns" else matrix

    recipe = fp8.FORMATS[layout.split()[0]]
    codes, scales = recipe.quantize(turn(weight).float(), SimpleNamespace(size=lambda: 1))
    expected = torch.cat([turn(codes).flatten(), turn(scales).flatten().view(torch.uint8)])

    message = torch.zeros(len(expected), dtype=torch.uint8, device=DEVICE)
    values, largest = weight.to(DEVICE, copy=True), torch.zeros(1, device=DEVICE)
    scaling = 1 + ["fp8", "mxfp8 by rows", "mxfp8 by columns"].index(layout)
    shape = (1, weight.numel()) if layout == "fp8" else weight.shape
    call("round_trip", scaling, DTYPES[dtype], *shape, values, message, largest)
    assert torch.equal(message.cpu(), expected)
    widened = turn(recipe.widen(codes, scales)).to(dtype)
    torch.testing.assert_close(values.cpu(), widened, rtol=0, atol=0, equal_nan=True)
