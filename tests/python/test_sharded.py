"""Both paths against one process, under the real wrappers on two or four ranks; see sharded.py."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import sharded
from support import DEVICE, has_fp8

SECONDS = int(os.environ.get("TEST_TIMEOUT", 900 if DEVICE == "cpu" else 150))

# Starting ranks takes longer than all the cases of a wrapper. A GPU's host has the cores for more.
FAMILIES = [("ddp", "fsdp1"), ("fsdp2",), ("zero3",), ("tensor",), ("four",)]
if DEVICE == "cpu":
    FAMILIES = [("ddp", "fsdp1", "fsdp2", "tensor"), ("zero3",), ("four",)]


@functools.cache
def launch(family):
    """For each rank, its verdicts and the end of its output."""
    count = 4 if family == ("four",) else sharded.RANKS
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        ranks = []
        for rank in range(count):
            command = [sys.executable, sharded.__file__, folder, str(rank), str(count), *family]
            with Path(folder, f"{rank}.log").open("w") as log:
                ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            codes = [process.poll() for process in ranks]
            if any(codes) or None not in codes:
                break
            time.sleep(0.2)
        results = []
        for rank, process in enumerate(ranks):
            process.kill()
            verdicts = Path(folder, f"{rank}.json")
            log = f"exit {process.wait()}: {Path(folder, f'{rank}.log').read_text()[-3000:]}"
            results.append((json.loads(verdicts.read_text()) if verdicts.exists() else {}, [log]))
        return results


@pytest.mark.parametrize(
    ("family", "case"),
    [
        pytest.param(family, case, id=case, marks=pytest.mark.xdist_group(family[0]))
        for family in FAMILIES
        for case in sharded.cases(family)
    ],
)
def test_matches_one_process(family, case):
    if "zero3" in family and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    if "-fp8-" in case and not has_fp8():
        pytest.skip("FP8 needs a Hopper card")
    problems = []
    for rank, (verdicts, unshown_log) in enumerate(launch(family)):
        if case not in verdicts:
            problems.append(f"rank {rank} never finished it. {''.join(unshown_log)}")
            unshown_log.clear()
        elif verdicts[case] != "passed":
            problems.append(f"rank {rank}: {verdicts[case]}")
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
