"""Starts ranks, each of which leaves a verdict for each of its cases in FOLDER/RANK.json."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
from support import DEVICE

SECONDS = int(os.environ.get("TEST_TIMEOUT", 900 if DEVICE == "cpu" else 150))

# Importing these takes longer than most launches, so ranks are forked from a server that has them.
# CUDA does not survive a fork.
CONTEXT = multiprocessing.get_context("forkserver" if DEVICE == "cpu" else "spawn")
multiprocessing.set_forkserver_preload(["support", "torch._dynamo", "peft"])


def with_log(main, folder, rank, *arguments):
    with Path(folder, f"{rank}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    main(folder, rank, *arguments)


def launch(main, count, *arguments):
    """Runs `main(folder, rank, *arguments)`. For each rank, its verdicts and its last output."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            CONTEXT.Process(target=with_log, args=(main, folder, rank, *arguments))
            for rank in range(count)
        ]
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            for process in ranks:
                process.start()
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            codes = [process.exitcode for process in ranks]
            if any(codes) or None not in codes:
                break
            time.sleep(0.2)
        results = []
        for rank, process in enumerate(ranks):
            process.kill()
            process.join()
            verdicts, log = (Path(folder, f"{rank}.{kind}") for kind in ("json", "log"))
            ending = f"exit {process.exitcode}: {log.read_text()[-3000:] if log.exists() else ''}"
            results.append(
                (json.loads(verdicts.read_text()) if verdicts.exists() else {}, [ending])
            )
        return results


def require_passed(results, case):
    """A rank's output is shown only with the first case that it did not finish."""
    problems = []
    for rank, (verdicts, unshown_log) in enumerate(results):
        if case not in verdicts:
            problems.append(f"rank {rank} never finished it. {''.join(unshown_log)}")
            unshown_log.clear()
        elif verdicts[case] != "passed":
            problems.append(f"rank {rank}: {verdicts[case]}")
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
