"""Runs the races one after another, printing and saving each as it ends."""

import argparse
import gc
import importlib
import importlib.metadata
import platform
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

import torch

from bench import bundles, report
from bench.lineup import Build, Lineup
from bench.problem import Problem
from bench.race import Race, failure_noted
from bench.results import Heat, Measurement, Run
from bench.shapes import Shape
from bench.suites import SUITES, shapes_of

Entry = tuple[str, Shape, int, list[Build]]  # suite, shape, tokens, our libraries


def describe_machine(on_gpu: bool) -> dict[str, str]:
    machine = {"device": torch.cuda.get_device_name() if on_gpu else platform.machine() + " CPU"}
    peers = ("liger-kernel", "deepspeed", "quack-kernels", "peft", "axolotl", "sonic-moe")
    for package in ("torch", "transformers", *peers):
        for found in importlib.metadata.distributions(name=package):
            machine.setdefault(package, found.version)
    return machine


def given_builds(builds: list[Build], tokens: list[int] | None) -> Iterator[Entry]:
    """Groups libraries named on the command line by the shape that each turns out to have."""
    known = {(it.hidden, it.intermediate): it for it in shapes_of("cuda").values()}
    groups: dict[Shape, list[Build]] = {}
    for build in builds:
        with failure_noted(build.label, Measurement()):
            info = build.context().info
            shape = known.get((info.hidden, info.intermediate))
            if shape is None:
                raise ValueError(f"{info.hidden}x{info.intermediate} is not in bench/shapes.py")
            groups.setdefault(shape, []).append(build)
    for shape, group in groups.items():
        for count in tokens or [dict(SUITES["tune"].cases).get(shape, 32768)]:
            yield "tune", shape, count, group


def add_variants(entries: list[Entry], variants: list[Build]) -> None:
    """Each joins the FP8 race of the shape that it turns out to have."""
    races = [(shape, builds) for suite, shape, _, builds in entries if suite == "fp8"]
    for variant in variants:
        with failure_noted(variant.label, Measurement()):
            info = variant.context().info
            sizes = (info.hidden, info.intermediate)
            fitting = [builds for it, builds in races if (it.hidden, it.intermediate) == sizes]
            if not fitting:
                raise ValueError(f"{info.hidden}x{info.intermediate} is not among the shapes")
            for builds in fitting:
                builds.append(variant)


def run_heat(options: argparse.Namespace, entry: Entry) -> Heat:
    suite, shape, tokens, builds = entry
    module = importlib.import_module(f"bench.suites.{suite}")
    make_problem = getattr(module, "make_problem", Problem)
    race = Race(suite, make_problem(shape, tokens, SUITES[suite].target))
    module.enter(Lineup(race, builds, options.skip, options.policies))
    race.run(options.rounds)
    if options.profile:
        race.profile()
    return race.heat


def run(
    options: argparse.Namespace,
    cases: list[tuple[str, Shape, int]],
    libraries: dict[Path, Future[Path]],
) -> bool:
    """Returns whether every contender ran, and every one of ours was right."""
    on_gpu = bool(options.libraries) or any(
        SUITES[suite].target == "cuda" for suite in options.suites
    )
    if on_gpu and not torch.cuda.is_available():
        raise OSError("PyTorch sees no GPU, and only the cpu suite runs without one")
    builds = {path: Build(str(path), library) for path, library in libraries.items()}
    entries = [
        (
            suite,
            shape,
            tokens,
            [builds[folder] for folder in bundles.folders_of(SUITES[suite], shape)],
        )
        for suite, shape, tokens in cases
    ]
    given = [builds[path] for path in options.libraries]
    if "fp8" in options.suites:
        add_variants(entries, given)
    else:
        entries += given_builds(given, options.tokens)
    record = Run(describe_machine(on_gpu))
    print(", ".join(f"{key} {value}" for key, value in record.machine.items()), flush=True)

    for entry in entries:
        suite, shape, tokens, _ = entry
        print(f"\n{suite}: {shape.name}, {tokens} tokens", flush=True)
        start = time.perf_counter()
        with failure_noted(suite, Measurement()):
            record.heats.append(run_heat(options, entry))
            record.save(options.out)
            print(report.heat_table(record.heats[-1]))
        gc.collect()  # the next problem needs this one's memory
        print(f"  ({time.perf_counter() - start:.0f} s)", flush=True)

    print(report.goal_table(record), flush=True)
    failures = (it.failure for heat in record.heats for it in heat.entries.values())
    unused = [build for build in given if not any(build in entry[-1] for entry in entries)]
    return len(record.heats) == len(entries) and not any(failures) and not unused
