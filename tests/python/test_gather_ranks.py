"""`quantize_gather` under `fully_shard` against one process, on up to 4 ranks; see gathered.py."""

import gathered
import launching
import pytest
from support import has_fp8

pytestmark = pytest.mark.xdist_group("gathered")


@pytest.fixture(scope="module")
def results():
    return launching.launch(gathered.main, gathered.RANKS)


@pytest.mark.parametrize("case", gathered.CASES)
def test_matches_one_process(results, case):
    if case.startswith("fp8_products") and not has_fp8():
        pytest.skip("FP8 needs a Hopper card")
    size = gathered.CASES[case][-1]
    launching.require_passed(results[:size], case)
