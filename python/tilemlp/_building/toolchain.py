"""Finds compilers and libraries, and says how they make a bundle's shared library.

It needs neither make nor a system BLAS nor a CUDA toolkit: pip can bring all but a C compiler.
"""

import ctypes
import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

Command = list[str]

LIBRARY = "bundle.so"

_INCLUDES = ["-I.", "-Iruntime"]
_C_FLAGS = ["-std=c11", "-O3", "-fPIC", *_INCLUDES]

# Every bundle has its own runtime, and must call that one whatever else the process has loaded.
_LINK_FLAGS = ["-shared", "-Wl,-Bsymbolic", "-Wl,--no-undefined", "-o", LIBRARY]

_USUAL_TOOLKIT = Path("/usr/local/cuda")
_OLDEST_NVCC = (12, 5)


@dataclass(frozen=True)
class Recipe:
    """Commands to run in the bundle's folder."""

    compiles: list[Command]  # independent of each other
    link: Command
    advice: str  # for when one of them fails


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: tuple[int, int]
    root: Path


def _compiler(variable: str, names: tuple[str, ...], package: str) -> Command:
    chosen = os.environ.get(variable)
    for command in [shlex.split(chosen)] if chosen else [[name] for name in names]:
        if found := shutil.which(command[0]):
            return [found, *command[1:]]
    missing = f"{variable}={chosen} was not found" if chosen else f"there is no {names[0]} on PATH"
    raise RuntimeError(
        f"tilemlp compiles its kernels on first use, but {missing}. "
        f"Install a compiler (apt install {package}), or name one in {variable}. "
        "tilemlp.precompile can also fill the cache on another machine."
    )


def _package_folders(name: str) -> list[Path]:
    found = importlib.util.find_spec(name)
    return [Path(folder) for folder in found.submodule_search_locations or ()] if found else []


def _wheel_folders(pattern: str) -> list[Path]:
    """In NVIDIA's wheels, which bring PyTorch's cuBLAS and CUDA runtime, and our extra's nvcc."""
    return [path for folder in _package_folders("nvidia") for path in sorted(folder.glob(pattern))]


def _search_flags(folders: Iterable[Path]) -> list[str]:
    return [flag for folder in folders for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]


def _openblas() -> tuple[list[str], list[str]]:
    """Flags to compile and to link. SciPy's build has a prefix on every symbol."""
    for folder in _package_folders("scipy_openblas32"):
        renames = [f"-D{name}=scipy_{name}" for name in ("cblas_sgemm", "openblas_get_num_threads")]
        libraries = [*_search_flags([folder / "lib"]), "-lscipy_openblas"]
        return [f"-I{folder / 'include'}", *renames], libraries
    return [], ["-lopenblas"]


def load_openblas() -> None:
    """A library that was built elsewhere looks for SciPy's build in the wrong folder."""
    for folder in _package_folders("scipy_openblas32"):
        ctypes.CDLL(str(folder / "lib/libscipy_openblas.so"))


def identity(for_card: bool) -> tuple[object, ...]:
    """What a library depends on besides its sources: this file's flags, and what it links to."""
    cuda = str(torch.version.cuda).partition(".")[0]
    linked = cuda if for_card else bool(_package_folders("scipy_openblas32"))
    return Path(__file__).read_bytes(), linked


def _examine_nvcc(path: Path) -> Nvcc | None:
    try:
        about = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        steps = subprocess.run([path, "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
    except OSError:
        return None
    version = re.search(r"release (\d+)\.(\d+)", about)
    top = re.search(r"^#\$ TOP=(.*)$", steps.stderr, re.MULTILINE)  # right even behind a wrapper
    root = Path(top[1]) if top else path.parent.parent
    return Nvcc(path, (int(version[1]), int(version[2])), root.resolve()) if version else None


@functools.cache
def find_nvcc() -> Nvcc:
    """The system's before pip's, but first of all one for the CUDA that PyTorch has loaded."""
    home, on_path = os.environ.get("CUDA_HOME"), shutil.which("nvcc")
    paths = [Path(home) / "bin/nvcc"] if home else []
    paths += [Path(on_path)] if on_path else []
    paths += [_USUAL_TOOLKIT / "bin/nvcc", *_wheel_folders("*/bin/nvcc")]
    others = []
    for nvcc in filter(None, map(_examine_nvcc, paths)):
        if nvcc.version >= _OLDEST_NVCC:
            if str(nvcc.version[0]) == str(torch.version.cuda).partition(".")[0]:
                return nvcc
            others.append(nvcc)
    if others:
        return others[0]
    raise RuntimeError(
        "tilemlp compiles its CUDA kernels on first use, but found no nvcc of version 12.5 or "
        "later. With PyTorch for CUDA 13, run: pip install 'tilemlp[nvcc]'. Otherwise install a "
        "CUDA toolkit, and put its nvcc on PATH or its folder in CUDA_HOME."
    )


def _objects(sources: Iterable[str]) -> list[str]:
    return [f"{source}.o" for source in sources]


def _compile_each(command: Command, sources: Iterable[str]) -> list[Command]:
    return [[*command, "-c", source, "-o", f"{source}.o"] for source in sources]


def for_cpu(sources: list[str]) -> Recipe:
    cc = _compiler("CC", ("cc", "gcc", "clang"), "gcc")
    blas_flags, blas_libraries = _openblas()
    return Recipe(
        _compile_each([*cc, *_C_FLAGS, "-fopenmp-simd", "-pthread", *blas_flags], sources),
        [*cc, *_LINK_FLAGS, *_objects(sources), *blas_libraries, "-pthread", "-lm"],
        "It needs the C library's headers, and OpenBLAS: pip install scipy-openblas32.",
    )


def for_cuda(sources: list[str], capability: tuple[int, int]) -> Recipe:
    cc = _compiler("CC", ("cc", "gcc", "clang"), "gcc")
    cxx = _compiler("CXX", ("c++", "g++", "clang++"), "g++")
    nvcc = find_nvcc()
    major = nvcc.version[0]
    card = "90a" if capability == (9, 0) else f"{capability[0]}{capability[1]}"
    cuda = [str(nvcc.path), "-std=c++17", "-O3", "-Xcompiler=-fPIC", *_INCLUDES]
    cuda += ["--split-compile=0"]  # on every core
    cuda += [f"-gencode=arch=compute_{card},code=sm_{card}"]
    cuda += [f"-ccbin={cxx[-1]}"] if len(cxx) == 1 else []
    if not (nvcc.root / "include/cublas_v2.h").exists():
        cuda += [f"-I{folder}" for folder in _wheel_folders(f"cu{major}/include")]

    # Wheels have only the versioned names. PyTorch's copies come first, being loaded already.
    names = [f"libcublas.so.{major}", f"libcudart.so.{major}"]
    folders = [path.parent for name in names for path in _wheel_folders(f"*/lib/{name}")]
    folders += [nvcc.root / "lib64", nvcc.root / "lib", *nvcc.root.glob("targets/*/lib")]
    libraries = _search_flags(folder for folder in dict.fromkeys(folders) if folder.is_dir())
    return Recipe(
        _compile_each(cuda, (source for source in sources if source.endswith(".cu")))
        + _compile_each([*cc, *_C_FLAGS], (source for source in sources if source.endswith(".c"))),
        [*cxx, *_LINK_FLAGS, *_objects(sources), *libraries, *(f"-l:{name}" for name in names)],
        f"It used {nvcc.path}; CUDA_HOME names another toolkit, and CXX another host compiler.",
    )
