"""`quantize_gather` under `fully_shard` against one process, on up to 4 ranks; see gathered.py."""

import json
import os
import subprocess
import sys

import gathered
import pytest
from support import DEVICE, has_fp8

pytestmark = pytest.mark.xdist_group("gathered")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Each rank's verdicts, and the end of their output."""
    folder = tmp_path_factory.mktemp("gathered")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if DEVICE == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, gathered.__file__, folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    files = [folder / f"{rank}.json" for rank in range(gathered.RANKS)]
    return [json.loads(f.read_text()) if f.exists() else {} for f in files], done.stderr[-3000:]


@pytest.mark.parametrize("case", gathered.CASES)
def test_matches_one_process(launch, case):
    if case.startswith("fp8_products") and not has_fp8():
        pytest.skip("FP8 needs a Hopper card")
    (verdicts, log), size = launch, gathered.CASES[case][-1]
    found = [one.get(case, f"never finished it. {log}") for one in verdicts[:size]]
    if problems := [f"rank {rank}: {one}" for rank, one in enumerate(found) if one != "passed"]:
        pytest.fail("\n".join(problems), pytrace=False)
