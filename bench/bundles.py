"""Generating the bundles, which needs Lua, and building them, which does not."""

import os
import subprocess
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from bench import ROOT
from bench.shapes import Shape
from bench.suites import SUITES, Suite

FOLDER = ROOT / "out" / "bench"


def folders_of(suite: Suite, shape: Shape) -> dict[Path, Shape]:
    """The bundles that one race needs."""
    return {FOLDER / suite.target / one.name: one for one in suite.bundles(shape)}


def generate(target: str) -> None:
    folders: dict[Path, Shape] = {}
    for suite in SUITES.values():
        for shape, _ in suite.cases if suite.target == target else ():
            folders |= folders_of(suite, shape)
    for folder, shape in folders.items():
        folder.parent.mkdir(parents=True, exist_ok=True)
        spec = folder.with_suffix(".lua")
        spec.write_text(shape.spec())
        command = [f"{ROOT}/bin/tilemlp", "generate", str(spec), "--target", target]
        if subprocess.run([*command, "-o", str(folder)], stdout=subprocess.DEVNULL).returncode:
            raise OSError(f"could not generate {folder}")


def _build(bundle: Path, prebuilt: bool) -> Path:
    if bundle.suffix == ".so":
        return bundle
    program = next(bundle.glob("*_program.c"), None)
    if program is None:
        raise FileNotFoundError(f"no bundle in {bundle}: run `make bench-generate`")
    library = Path("build") / f"lib{program.name.removesuffix('_program.c')}.so"
    if not prebuilt:
        command = ["make", "-s", "-j2", "-C", str(bundle), "BUILD=build", str(library)]
        made = subprocess.run(command, capture_output=True, text=True)
        if made.returncode:
            raise RuntimeError(f"{bundle} did not build:\n{made.stderr[-2000:]}")
    return bundle / library


def start_builds(bundles: Iterable[Path], prebuilt: bool) -> dict[Path, Future[Path]]:
    """The shared library of each bundle folder. A path to a library stands for itself."""
    pool = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2))
    builds = {bundle: pool.submit(_build, bundle, prebuilt) for bundle in dict.fromkeys(bundles)}
    pool.shutdown(wait=False)
    return builds
