"""Compiling on first use: once for all ranks, with what pip can install, or a clear error."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from support import SHARED_LAYERS
from tilemlp import _capi
from tilemlp._building import cache, toolchain

pytestmark = pytest.mark.host

SPEC, BF16_SPEC = (layer.spec() for layer in SHARED_LAYERS[:2])

RANK = """
import sys, torch, tilemlp
layer = tilemlp.MLP(64, 160)
print("ready", flush=True)
sys.stdin.readline()
print(layer(torch.zeros(3, 64)).sum().item())
"""


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEMLP_CACHE", str(tmp_path / "a cache"))
    toolchain.find_nvcc.cache_clear()
    yield
    toolchain.find_nvcc.cache_clear()


@pytest.fixture
def no_toolkit(monkeypatch, tmp_path):
    folders = [f for f in os.get_exec_path() if not shutil.which("nvcc", path=f)]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(toolchain, "_USUAL_TOOLKIT", tmp_path / "absent")
    if not shutil.which("c++"):
        pytest.skip("the system's nvcc shares a folder with its C++ compiler")


def test_ranks_that_start_together_compile_once(capsys):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", RANK]
    ranks = [subprocess.Popen(command, env=environment, text=True, **pipes) for _ in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 2
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    outputs, notices = zip(*(rank.communicate() for rank in ranks), strict=True)
    assert outputs == ("0.0\n",) * 2, notices
    assert "".join(notices).count("tilemlp: compiling") == 1

    library = cache.library_for(SPEC, None)
    assert capsys.readouterr().err == ""
    assert "libtorch" not in subprocess.check_output(["ldd", library], text=True)


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(RuntimeError, match="apt install gcc"):
        cache.library_for(SPEC, None)


def test_a_missing_nvcc_says_what_to_install(monkeypatch, no_toolkit):
    monkeypatch.setattr(toolchain, "_wheel_folders", lambda _: [])
    with pytest.raises(RuntimeError, match=r"pip install 'tilemlp\[nvcc\]'"):
        cache.library_for(SPEC, (9, 0))


def test_a_failed_build_shows_why_and_leaves_no_library(monkeypatch):
    monkeypatch.setenv("CC", "cc -include no_such_header.h")
    with pytest.raises(RuntimeError, match=r"(?s)could not compile.*no_such_header"):
        cache.library_for(SPEC, None)
    assert [path.suffix for path in cache.folder().glob("*/*")] == [".lock"]


def test_a_cache_that_cannot_be_written(monkeypatch):
    monkeypatch.setenv("TILEMLP_CACHE", f"{__file__}/below-a-file")
    with pytest.raises(RuntimeError, match="Set TILEMLP_CACHE"):
        cache.library_for(SPEC, None)


def test_a_cuda_bundle_builds_and_loads_from_wheels_alone(no_toolkit):
    if not torch.version.cuda or not toolchain._wheel_folders("*/bin/nvcc"):
        pytest.skip("needs PyTorch for CUDA 13, and the nvcc extra")
    path = cache.library_for(BF16_SPEC, (9, 0))
    needed = subprocess.check_output(["ldd", path], text=True, env={"PATH": os.environ["PATH"]})
    cuda_libraries = [line for line in needed.splitlines() if "libcu" in line]
    assert len(cuda_libraries) >= 2
    assert all("/nvidia/" in line for line in cuda_libraries), needed
    assert _capi.Library(path).config(0).dtype == _capi.Dtype.BF16
