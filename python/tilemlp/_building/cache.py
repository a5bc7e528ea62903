"""Compiled bundles on disk, each built once however many ranks ask for it at the same moment."""

import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tilemlp._building import generator, toolchain

Capability = tuple[int, int]


def folder() -> Path:
    if chosen := os.environ.get("TILEMLP_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilemlp"


def _say(message: str) -> None:
    print(f"tilemlp: {message}", file=sys.stderr, flush=True)


def _build(files: Mapping[str, str], recipe: toolchain.Recipe, library: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="building-", dir=library.parent) as scratch:
        for name, text in files.items():
            path = Path(scratch, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")

        def run(command: toolchain.Command) -> None:
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(
                    f"tilemlp could not compile its kernels. {recipe.advice}\n"
                    f"$ {shlex.join(command)}\n{(done.stdout + done.stderr)[-4000:]}"
                )

        # The target's source takes longer than all the others together.
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(run, recipe.compiles))
        run(recipe.link)
        Path(scratch, toolchain.LIBRARY).replace(library)  # so it is whole, or absent


def library_for(spec: Mapping[str, object], card: Capability | None) -> Path:
    """The shared library of a spec, for one kind of card or for the CPU."""
    name, target = spec["name"], "cuda" if card else "cpu"
    files = generator.generate(spec, target)
    sources = [f"{name}_cuda.cu" if card else f"{name}_cpu.c", f"{name}_program.c"]
    sources += sorted(path for path in files if path.startswith("runtime/") and path.endswith(".c"))
    recipe = toolchain.for_cuda(sources, card) if card else toolchain.for_cpu(sources)

    inputs = (sorted(files.items()), recipe, platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]
    library = folder() / f"{target}-{digest}" / f"lib{name}.so"
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        lock = library.with_suffix(".lock").open("a")
    except OSError as error:
        raise RuntimeError(
            f"tilemlp cannot write its cache: {error}. Set TILEMLP_CACHE to a folder that it may."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # released even if its holder is killed
        except OSError:
            _say(f"{folder()} has no file locks, so each process compiles for itself")
        if not library.exists():
            _say(f"compiling {name} for {target}, once, into {folder()}")
            start = time.monotonic()
            _build(files, recipe, library)
            _say(f"compiled {name} in {time.monotonic() - start:.0f} s")
    return library
