"""A wheel and an install from git both run the example, away from the checkout and without Lua."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers
from test_models import build

pytestmark = pytest.mark.host

ROOT = Path(__file__).resolve().parents[2]


def pip(*words):
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([sys.executable, "-m", "pip", *words, *offline], check=True)


def from_wheel(folder):
    pip("wheel", ROOT, "--wheel-dir", folder)
    return next(folder.glob("tilemlp-*.whl"))


def from_git(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


def save_tiny_model(folder):
    words = ["[UNK]", "the", "of", "a", "is", "to", "in"]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    build("llama").save_pretrained(folder)


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_an_install_runs_the_example(source, tmp_path):
    pytest.importorskip("hatchling")
    pip("install", source(tmp_path), "--target", tmp_path / "site")
    save_tiny_model(tmp_path / "model")
    shutil.copy(ROOT / "examples/finetune.py", tmp_path)
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("cc", "as", "ld"):  # the system's own, since a wrapper would search PATH for them
        (tools / name).symlink_to(shutil.which(name, path=os.defpath) or shutil.which(name))
    environment = os.environ | {
        "PATH": str(tools),
        "PYTHONPATH": str(tmp_path / "site"),
        "TILEMLP_CACHE": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "finetune.py", "--model=model", "--steps=8", "--learning-rate=1e-2"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "tilemlp: compiling" in done.stderr
    assert "calls: 8 generated" in done.stdout
    first, last = map(float, re.search(r"loss: (\S+) -> (\S+)", done.stdout).groups())
    assert last < first / 2
