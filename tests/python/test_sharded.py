"""Both paths against one process, under the real wrappers on two or four ranks; see sharded.py."""

import functools
import importlib.util

import launching
import pytest
import sharded
from support import DEVICE, has_fp8

# Starting ranks takes longer than all the cases of a wrapper. A GPU's host has the cores for more.
FAMILIES = [("ddp", "fsdp1"), ("fsdp2",), ("zero3",), ("tensor",), ("four",)]
if DEVICE == "cpu":
    FAMILIES = [("ddp", "fsdp1", "fsdp2", "tensor"), ("zero3",), ("four",)]


@functools.cache
def launch(family):
    count = 4 if family == ("four",) else sharded.RANKS
    return launching.launch(sharded.main, count, count, family)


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
    launching.require_passed(launch(family), case)
