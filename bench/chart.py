"""The README's chart: time against scratch, one panel per headline shape."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bench import results as names
from bench.results import MIB, Heat, Run, checkpointed

OUR_COLOUR = "#0b62d6"
PEERS = {  # legend, marker, colour
    names.LIGER: ("Liger tiled", "s", "#d1495b"),
    names.LIGER_4096: ("Liger tiled, 4096 rows", "D", "#e08e45"),
    names.DEEPSPEED: ("DeepSpeed TiledMLP", "^", "#8a4fb0"),
    names.UNTILED: ("PyTorch, untiled", "o", "#444444"),
    names.COMPILED: ("torch.compile, untiled", "x", "#444444"),
    names.LIGER_UNTILED: ("Liger, untiled", "+", "#2e8b57"),
    names.LIGER_FUSED: ("Liger, fused and untiled", "1", "#2e8b57"),
    names.QUACK: ("quack, untiled", "*", "#b8860b"),
}


def draw_panel(axes: Any, heat: Heat) -> None:
    points = {
        name: (entry.scratch / MIB, entry.ms)
        for name, entry in heat.timed().items()
        if entry.scratch and not entry.fp8 and not name.endswith(checkpointed(""))
    }
    ours = {at for name, at in points.items() if heat.entries[name].plan and name != names.LIBRARY}
    curve = zip(*sorted(ours), strict=True)
    axes.plot(*curve, "o-", color=OUR_COLOUR, markersize=4, label="tilemlp")
    for name, (label, marker, colour) in PEERS.items():
        if name in points:
            axes.plot(*points[name], marker, color=colour, markersize=7, label=label)
    if floor := heat.timed().get(names.FLOOR):
        axes.axhline(floor.ms, color="#888888", linestyle=":", label="11 bare products on cuBLAS")

    axes.set_title(
        f"{heat.hidden} \N{MULTIPLICATION SIGN} {heat.intermediate}, {heat.tokens:,} tokens"
    )
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("scratch and kept activations, MiB")
    times = [ms for _, ms in points.values() if ms]
    if max(times) > 5 * min(times):  # one slow peer would flatten all the others
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_ylabel("ms, on a log scale")
    else:
        axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.grid(color="#eeeeee")
    axes.spines[["top", "right"]].set_visible(False)


def draw(run: Run, path: Path) -> None:
    heats = [heat for heat in run.heats if heat.suite == "headline"]
    if not heats:
        raise ValueError("these results have no headline suite to draw")
    # Text stays text, and ids are fixed, so that the same results give the same small file.
    style = {"svg.fonttype": "none", "svg.hashsalt": "tilemlp", "font.size": 9}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(1 + 3.3 * len(heats), 3.9), layout="constrained")
        panels = figure.subplots(1, len(heats), squeeze=False)[0]
        legend: dict[str, Any] = {}
        for axes, heat in zip(panels, heats, strict=True):
            draw_panel(axes, heat)
            handles, labels = axes.get_legend_handles_labels()
            legend |= dict(zip(labels, handles, strict=True))
        panels[0].set_ylabel("forward + backward, ms")
        figure.suptitle(f"One SwiGLU layer in bf16 on {run.machine['device']}")
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
        figure.savefig(path, metadata={"Date": None})
