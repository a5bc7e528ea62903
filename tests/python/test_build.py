"""Compiling on first use: once for all ranks, with what pip can install, or a clear error."""

import errno
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import tilemlp
import torch
from support import SHARED_LAYERS
from tilemlp import _capi
from tilemlp._building import cache, generator, toolchain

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


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    """Sets CC to a shell script. By default that at once makes a library of a few bytes."""

    def use(body="echo code > bundle.so"):
        script = tmp_path / "cc"
        script.write_text(f"#!/bin/sh\n{body}\n")
        script.chmod(0o755)
        monkeypatch.setenv("CC", str(script))

    return use


@pytest.mark.parametrize("damage", [lambda _: b"", lambda b: b[:-9], lambda b: b"\0" + b[1:]])
def test_a_damaged_library_is_built_again(compiler, capsys, damage):
    compiler()
    library = cache.library_for(SPEC, None)
    whole = library.read_bytes()
    library.write_bytes(damage(whole))
    (library.parent / "building-killed").mkdir()
    assert cache.library_for(SPEC, None).read_bytes() == whole
    assert "is damaged" in capsys.readouterr().err
    assert not list(library.parent.glob("building-*"))


@pytest.mark.parametrize("writer", ["tilemlp", "compiler"])
def test_a_full_disk_is_named(compiler, monkeypatch, writer):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    compiler("echo code | cat > /dev/full")
    if writer == "tilemlp":
        monkeypatch.setattr(Path, "write_text", fail)
    with pytest.raises(RuntimeError, match=r"a cache, because its disk is full.*TILEMLP_CACHE"):
        cache.library_for(SPEC, None)


def test_a_noexec_cache_is_named_before_compiling(monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(RuntimeError, match=r"mounted noexec.*TILEMLP_CACHE"):
        tilemlp.MLP(48, 80)(torch.zeros(3, 48))
    assert not cache.folder().exists()


def test_ctrl_c_ends_the_compilers_and_says_so(compiler, capsys, tmp_path):
    first = tmp_path / "first"
    compiler(f"sleep 0.2; mkdir {first} && echo $$ > {first}/id && kill -INT $PPID; sleep 20")
    with pytest.raises(KeyboardInterrupt):
        cache.library_for(SPEC, None)
    assert "interrupted after" in capsys.readouterr().err
    assert not Path("/proc", (first / "id").read_text().strip()).exists()
    assert [path.suffix for path in cache.folder().glob("*/*")] == [".lock"]


def test_a_long_build_says_which_bundle_and_how_long(compiler, capsys, monkeypatch):
    compiler()
    monkeypatch.setattr(cache, "_NOTICE_SECONDS", 0.0)
    cache.library_for(SPEC, None)
    first, second, *_, last = capsys.readouterr().err.splitlines()
    assert "compiling mlp_64x160_fp32 for cpu with activation silu" in first
    assert re.search(r"still compiling mlp_64x160_fp32 for cpu, \d+ s so far", second)
    assert re.search(r"compiled mlp_64x160_fp32 for cpu in \d+ s", last)


@pytest.mark.parametrize("place", [(_capi.Plan, "forward"), (generator, "_start")])
def test_a_child_that_is_forked_during_a_call_can_call(monkeypatch, place):
    monkeypatch.undo()  # for the cache that the other tests share
    layer, x = tilemlp.MLP(64, 160), torch.randn(5, 64)
    weights = {name: getattr(layer, f"{name}_proj").weight for name in ("gate", "up", "down")}
    expected, real = layer(x), getattr(*place)
    inside, forked = threading.Event(), threading.Event()

    def stalling(*args):
        if not inside.is_set():
            inside.set()
            forked.wait()
        return real(*args)

    def call(rows):
        assert torch.allclose(tilemlp.mlp(x, **weights, rows=rows), expected, atol=1e-6)

    monkeypatch.setattr(*place, stalling)
    monkeypatch.setattr("tilemlp._forking._PATIENCE", 0.1, raising=False)
    rows = 9001 + len(place[1])  # options that Lua has yet to read
    thread = threading.Thread(target=call, args=[rows])
    thread.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(target=call, args=[2 * rows])
    child.start()
    forked.set()
    thread.join()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_filled_cache_serves_a_machine_without_a_compiler(monkeypatch, tmp_path):
    with torch.device("meta"):
        model = torch.nn.Sequential(*(tilemlp.MLP(16, 48, "relu") for _ in range(2)))
    with pytest.raises(ValueError, match="give a target"):
        tilemlp.precompile(model)
    (library,) = tilemlp.precompile(model, target="cpu", tensor_parallel=2)
    assert library.name == "libmlp_16x24_fp32.so"

    monkeypatch.setenv("TILEMLP_CACHE", str(cache.folder().rename(tmp_path / "elsewhere")))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    layer, x = tilemlp.MLP(16, 24, "relu"), torch.randn(5, 16)
    assert torch.allclose(layer(x), tilemlp.MLP.forward(layer, x), atol=1e-6)


def test_precompile_needs_no_card_and_checks_its_options(monkeypatch):
    monkeypatch.setattr(cache, "library_for", lambda spec, card: (spec["name"], card))
    model = tilemlp.MLP(64, 160, device="meta")
    found = tilemlp.precompile(model, target="sm_120", dtype=torch.bfloat16, tensor_parallel=3)
    assert sorted(found) == [("mlp_64x52_bf16", (12, 0)), ("mlp_64x54_bf16", (12, 0))]
    for options in ({"target": "sm_75"}, {"dtype": torch.float64}, {"tensor_parallel": 0}):
        with pytest.raises(ValueError, match=r"sm_75|float64|positive"):
            tilemlp.precompile(model, **{"target": "cpu"} | options)
    with pytest.raises(ValueError, match="call patch first"):
        tilemlp.precompile(torch.nn.Linear(2, 2))


def test_a_cuda_bundle_builds_and_loads_from_wheels_alone(no_toolkit):
    if not torch.version.cuda or not toolchain._wheel_folders("*/bin/nvcc"):
        pytest.skip("needs PyTorch for CUDA 13, and the nvcc extra")
    path = cache.library_for(BF16_SPEC, (9, 0))
    needed = subprocess.check_output(["ldd", path], text=True, env={"PATH": os.environ["PATH"]})
    cuda_libraries = [line for line in needed.splitlines() if "libcu" in line]
    assert len(cuda_libraries) >= 2
    assert all("/nvidia/" in line for line in cuda_libraries), needed
    assert _capi.Library(path).config(0).dtype == _capi.Dtype.BF16
