"""The command line. PyTorch is imported only after the builds have started: both take seconds."""

import argparse
import shutil
import sys
from pathlib import Path

from bench import bundles, report
from bench.policy import Policy
from bench.results import Run
from bench.shapes import Shape
from bench.suites import SUITES, shapes_of

TARGETS = ["cuda", "cpu"]

SUITES_HELP = "; ".join(f"{name}: {suite.about}" for name, suite in SUITES.items())

SKIP_HELP = """compile, deepspeed, liger-fused, quack, checkpoint, patch: those contenders;
untiled: the fp8 suite's untiled layers; curve: the budgets that only the chart needs; check: the
reference, to time an unfinished kernel"""

LIBRARIES_HELP = """tune, fp8: bundle folders or .so files, each raced under every policy. A file is
named lib<bundle>.so or lib<bundle>.<variant>.so"""

POLICIES_HELP = "tune, fp8: each as auto, budget=1GiB,keep=all or rows=N,block=N"

EXAMPLE = """To race two variants of the FP8 kernels and two more policies on one shape:
python -m bench run --suites fp8 --shapes llama3_8b --skip untiled
--libraries libllama3_8b_fp8.a.so libllama3_8b_fp8.b.so --policies auto rows=8192,block=7168"""


def usual_suites(target: str) -> list[str]:
    return [name for name, suite in SUITES.items() if suite.by_default and suite.target == target]


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="python -m bench")
    commands = top.add_subparsers(dest="command", required=True)
    results = bundles.FOLDER / "results.json"

    generate = commands.add_parser("generate", help="write the bundles to out/bench (needs Lua)")
    generate.add_argument("--target", choices=TARGETS, help="default: both")

    race = commands.add_parser("run", help="build the bundles, check and time them", epilog=EXAMPLE)
    add = race.add_argument
    usual = f"(default: {' '.join(usual_suites('cuda'))}, or cpu without a GPU)"
    add("--suites", nargs="+", choices=list(SUITES), help=f"{SUITES_HELP} {usual}")
    add("--shapes", nargs="+", choices=sorted(set().union(*map(shapes_of, TARGETS))))
    add("--tokens", nargs="+", type=int, help="instead of the suites' own counts")
    parts = ["compile", "deepspeed", "liger-fused", "quack", "checkpoint", "patch"]
    parts += ["untiled", "curve", "check"]
    add("--skip", nargs="+", choices=parts, default=[], help=SKIP_HELP)
    add("--rounds", type=int, default=7)
    add("--libraries", nargs="+", type=Path, default=[], help=LIBRARIES_HELP)
    add("--policies", nargs="+", default=["auto"], help=POLICIES_HELP)
    add("--profile", action="store_true", help="also list the time of each kernel")
    add("--prebuilt", action="store_true", help="use the libraries as they are, without make")
    add("--out", type=Path, default=results, help="the results, as JSON")
    add("--chart", type=Path, help="also draw the headline suite, if it ran, to this SVG file")

    show = commands.add_parser("report", help="print the tables of saved results")
    show.add_argument("results", nargs="?", type=Path, default=results)
    show.add_argument("--chart", type=Path, help="also draw the headline suite to this SVG file")
    return top


def draw_chart(results: Path, path: Path) -> None:
    from bench import chart

    chart.draw(Run.load(results), path)


def select_cases(options: argparse.Namespace) -> list[tuple[str, Shape, int]]:
    cases = (
        (suite, shape, count)
        for suite in options.suites
        if not (suite == "tune" and options.libraries)
        for shape, tokens in SUITES[suite].cases
        if not options.shapes or shape.name in options.shapes
        for count in options.tokens or [tokens]
    )
    return list(dict.fromkeys(cases))


def run(options: argparse.Namespace) -> bool:
    if min(options.rounds, *options.tokens or [1]) < 1:
        raise ValueError("--rounds and --tokens must be 1 or more")
    options.policies = {text: Policy.parse(text) for text in options.policies}
    usual = usual_suites("cuda" if shutil.which("nvidia-smi") else "cpu")
    options.suites = options.suites or (["tune"] if options.libraries else usual)
    cases = select_cases(options)
    if options.libraries and {"tune", "fp8"} <= set(options.suites):
        raise ValueError("--libraries go to tune or to fp8, not to both")
    if not cases and (not options.libraries or "fp8" in options.suites):
        raise ValueError("none of those shapes is in those suites")
    folders = [
        folder for suite, shape, _ in cases for folder in bundles.folders_of(SUITES[suite], shape)
    ]
    libraries = bundles.start_builds(folders + options.libraries, options.prebuilt)

    from bench import runner

    passed = runner.run(options, cases, libraries)
    if options.chart and "headline" in options.suites:
        draw_chart(options.out, options.chart)
    return passed


def main() -> int:
    options = parser().parse_args()
    if options.command == "generate":
        for target in [options.target] if options.target else TARGETS:
            bundles.generate(target)
    elif options.command == "report":
        saved = Run.load(options.results)
        for heat in saved.heats:
            print(f"{heat.suite}: {heat.title}\n{report.heat_table(heat)}")
        print(report.goal_table(saved))
        if options.chart:
            draw_chart(options.results, options.chart)
    elif not run(options):
        return 1
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ValueError, OSError) as error:
        sys.exit(f"bench: {error}")
