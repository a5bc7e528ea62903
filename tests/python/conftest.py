"""`--device cuda` runs the same tests on the GPU, and the ranks over NCCL."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

os.environ.setdefault("TILEMLP_CACHE", str(Path(__file__).resolve().parents[2] / "build/python"))
os.environ["HF_HUB_OFFLINE"] = "1"  # which also stops the telemetry of TRL
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "host: uses no device, so --device cuda leaves it out")
    os.environ["TILEMLP_TEST_DEVICE"] = config.getoption("device")
    if config.getoption("device") == "cuda" and not hasattr(config, "workerinput"):
        import support

        if not support.torch.cuda.is_available():
            raise pytest.UsageError("--device cuda: PyTorch sees no GPU")
        threading.Thread(target=compile_ahead, args=[support], daemon=True).start()


def compile_ahead(support):
    """nvcc takes longer than the tests, so all the bundles are started at once."""
    from tilemlp._building import cache

    card = support.torch.cuda.get_device_capability()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for layer in support.SHARED_LAYERS:
            pool.submit(cache.library_for, layer.spec(), card)


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") == "cuda":
        items[:] = [item for item in items if not item.get_closest_marker("host")]


@pytest.fixture(autouse=True)
def fresh_state():
    import torch
    from tilemlp._paths import generic

    torch.manual_seed(0)
    generic._warned.clear()


@pytest.fixture
def c_calls(monkeypatch):
    """Each call of the C API: its name, and the rows of G and U that it kept or found kept."""
    from tilemlp import _capi

    calls = []
    for name in ("forward", "backward"):

        def spy(plan, args, name=name, real=getattr(_capi.Plan, name)):  # noqa: B008
            calls.append((name, plan.info.kept_rows))
            real(plan, args)

        monkeypatch.setattr(_capi.Plan, name, spy)
    return calls
