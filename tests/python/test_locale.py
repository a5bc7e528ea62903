"""A trainer's locale changes nothing that the generator writes."""

import locale
import subprocess

import pytest
from tilemlp._building import generator

pytestmark = pytest.mark.host


def test_a_bundle_is_the_same_in_any_locale(tmp_path, monkeypatch):
    # Turkish has a decimal comma, its own order of letters, and another capital for i.
    if subprocess.run(["localedef", "-i", "tr_TR", "-f", "ISO-8859-9", tmp_path / "tr"]).returncode:
        pytest.skip("the sources of locales are not installed")
    formula = "function(x) return 0.8944 * relu(x) ^ 2 - 0.4472 * gelu(x) end"
    keys = {"name": "tiny", "hidden": 8, "intermediate": 8, "activation": formula}
    expected = generator.generate(keys, "cpu")
    assert any("0.8944" in text for text in expected.values())

    monkeypatch.setenv("LOCPATH", str(tmp_path))
    before = locale.setlocale(locale.LC_ALL)
    locale.setlocale(locale.LC_ALL, "tr")
    try:
        assert generator.generate(keys, "cpu") == expected
        assert locale.localeconv()["decimal_point"] == ","
    finally:
        locale.setlocale(locale.LC_ALL, before)
