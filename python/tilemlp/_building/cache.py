"""Compiled bundles on disk, each built once however many ranks ask for it at the same moment.

A library's place depends on its sources and on the kind of machine, but not on the compiler, so a
filled cache serves a machine that has none. Each library ends with its own checksum.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tilemlp import _capi as capi
from tilemlp._building import generator, jobs, toolchain

Capability = tuple[int, int]

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_NOTICE_SECONDS = 10.0
_ADVICE = "Set TILEMLP_CACHE to another folder."


def folder() -> Path:
    if chosen := os.environ.get("TILEMLP_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilemlp"


def _say(message: str) -> None:
    print(f"tilemlp: {message}", file=sys.stderr, flush=True)


class _Progress:
    """Says at intervals what is taking so long."""

    def __init__(self, activity: str) -> None:
        self.activity = activity
        self.start = self.last_notice = time.monotonic()

    @property
    def elapsed(self) -> str:
        return f"{time.monotonic() - self.start:.0f} s"

    def __call__(self) -> None:
        if time.monotonic() - self.last_notice >= _NOTICE_SECONDS:
            self.last_notice = time.monotonic()
            _say(f"still {self.activity}, {self.elapsed} so far")


def _is_whole(library: Path) -> bool:
    try:
        data = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_CHECKSUM_BYTES]).digest() == data[-_CHECKSUM_BYTES:]


def _sources(name: object, files: Mapping[str, str], card: Capability | None) -> list[str]:
    sources = [f"{name}_cuda.cu" if card else f"{name}_cpu.c", f"{name}_program.c"]
    return sources + sorted(p for p in files if p.startswith("runtime/") and p.endswith(".c"))


def _build(
    files: Mapping[str, str], recipe: toolchain.Recipe, library: Path, progress: _Progress
) -> None:
    # Not a TemporaryDirectory, which a child that is forked meanwhile would remove when it exits.
    scratch = Path(tempfile.mkdtemp(prefix="building-", dir=library.parent))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        for name, text in files.items():
            path = Path(scratch, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        try:
            jobs.run(recipe.compiles, scratch, progress)
            jobs.run([recipe.link], scratch, progress)
        except jobs.Failure as failure:
            for code in (errno.ENOSPC, errno.EDQUOT):
                if os.strerror(code) in str(failure):
                    raise OSError(code, os.strerror(code)) from failure
            message = f"tilemlp could not compile its kernels. {recipe.advice}\n{failure}"
            raise RuntimeError(message) from None
        built = Path(scratch, toolchain.LIBRARY)
        with built.open("r+b") as file:
            file.write(hashlib.sha256(file.read()).digest())
        built.replace(library)


@contextlib.contextmanager
def _turn_to_build(library: Path, title: str) -> Iterator[None]:
    library.parent.mkdir(parents=True, exist_ok=True)
    progress = _Progress(f"waiting for another process to compile {title}")
    with library.with_suffix(".lock").open("a") as lock, contextlib.ExitStack() as release:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a killed holder releases it
            except BlockingIOError:
                time.sleep(0.05)
                progress()
                continue
            except OSError:
                _say(f"{folder()} has no file locks, so each process compiles for itself")
                break
            # Closing is not enough, for a child that was forked meanwhile has the file open too.
            release.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            for abandoned in library.parent.glob("building-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            break
        yield


def _compile(
    spec: Mapping[str, object], files: Mapping[str, str], card: Capability | None, library: Path
) -> None:
    target = f"cuda (sm_{card[0]}{card[1]})" if card else "cpu"
    title = f"{spec['name']} for {target}"
    sources = _sources(spec["name"], files, card)
    recipe = toolchain.for_cuda(sources, card) if card else toolchain.for_cpu(sources)
    with _turn_to_build(library, title):
        if _is_whole(library):
            return
        if library.exists():
            _say(f"{library} is damaged, and will be replaced")
        _say(f"compiling {title} with activation {spec['activation']}, once, into {folder()}")
        progress = _Progress(f"compiling {title}")
        try:
            _build(files, recipe, library, progress)
        except KeyboardInterrupt:
            _say(f"interrupted after {progress.elapsed}; {title} will be compiled next time")
            raise
        _say(f"compiled {title} in {progress.elapsed}")


def library_for(spec: Mapping[str, object], card: Capability | None) -> Path:
    """The shared library of a spec, for one kind of card or for the CPU."""
    target = "cuda" if card else "cpu"
    files = generator.generate(spec, target)
    machine = (platform.machine(), platform.libc_ver(), card, toolchain.identity(bool(card)))
    digest = hashlib.sha256(repr((sorted(files.items()), machine)).encode()).hexdigest()[:20]
    library = folder() / f"{target}-{digest}" / f"lib{spec['name']}.so"
    if not _is_whole(library):
        try:
            _compile(spec, files, card, library)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            problem = "its disk is full" if is_full else "it cannot be written"
            raise RuntimeError(
                f"tilemlp cannot add {spec['name']} to its cache in {folder()}, because "
                f"{problem}: {error}. {_ADVICE}"
            ) from error
    return library


def _require_executable(place: Path) -> None:
    nearest = next(path for path in (place, *place.parents) if os.path.exists(path))
    if os.statvfs(nearest).f_flag & os.ST_NOEXEC:
        raise RuntimeError(
            f"tilemlp cannot load kernels from its cache in {place}, because that file system is "
            f"mounted noexec. {_ADVICE}"
        )


def load(spec: Mapping[str, object], card: Capability | None) -> capi.Library:
    _require_executable(folder())
    path = library_for(spec, card)
    try:
        if not card:
            toolchain.load_openblas()
        return capi.Library(path)
    except OSError as error:
        raise RuntimeError(
            f"tilemlp cannot load {path}: {error}. If a library that it needs has moved, delete "
            "the file, and it will be compiled again."
        ) from error
