"""What a run records, and the names that several suites or the chart share."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FLOOR = "bare products"
UNTILED = "untiled"
COMPILED = "torch.compile"
LIGER_UNTILED = "Liger untiled"
LIGER_FUSED = "Liger fused"
QUACK = "quack"
LIGER = "Liger tiled"
LIGER_4096 = "Liger tiled 4096"
DEEPSPEED = "DeepSpeed tiled"
UNTILED_LAYERS = (UNTILED, COMPILED, LIGER_UNTILED, LIGER_FUSED, QUACK)

AUTO = "ours"
LIBRARY = "ours, library path"
KEEP = "ours, keep all"
FP8 = "ours FP8"
FP8_FAST_FLOOR = "bare FP8 products, fast sums"

MIB = 1 << 20

ERROR_RATIO = 1.1  # the limit on our error, as a multiple of the untiled layer's
FP8_ERROR = 0.12  # the limit on our relative error in FP8


def checkpointed(name: str) -> str:
    return f"{name}, ckpt"


def within(rival: str, share: float = 1) -> str:
    """Ours, given a share of the rival's measured scratch as its budget."""
    return f"ours in {rival}" + (f" x{share:g}" if share != 1 else "")


@dataclass
class Measurement:
    ms: float | None = None
    rounds_ms: list[float] = field(default_factory=list)
    scratch: int | None = None  # bytes, kept ones included
    errors: dict[str, float] = field(default_factory=dict)
    error_ratio: float | None = None  # the worst, over the results, to the untiled layer's error
    fp8: bool = False  # then the errors have a limit of their own, and the ratio has none
    plan: str = ""
    kernels: list[tuple[str, int, float]] = field(default_factory=list)  # name, calls, ms
    failure: str = ""


@dataclass
class Goal:
    """`ours` is at least `speedup` times as fast as `rival`, or as the fastest of several."""

    ours: str
    rival: str | Sequence[str]
    speedup: float | None  # None for a goal on scratch alone
    scratch_share: float | None = 1  # of the rival's scratch, at most
    scratch_bytes: float | None = None


@dataclass
class Heat:
    """Contenders that were timed together. Only within one are times comparable."""

    suite: str
    shape: str
    hidden: int
    intermediate: int
    tokens: int
    entries: dict[str, Measurement] = field(default_factory=dict)
    goals: list[Goal] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.hidden}x{self.intermediate}, {self.tokens} tokens"

    def timed(self) -> dict[str, Measurement]:
        return {name: entry for name, entry in self.entries.items() if entry.ms is not None}

    def fastest(self, names: Sequence[str]) -> str:
        """The first name, if none of them was timed."""
        times = [(entry.ms, name) for name, entry in self.timed().items() if name in names]
        return min(times)[1] if times else names[0]


@dataclass
class Run:
    machine: dict[str, str]
    heats: list[Heat] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Run":
        data: dict[str, Any] = json.loads(path.read_text())
        for heat in data["heats"]:
            heat["entries"] = {name: Measurement(**it) for name, it in heat["entries"].items()}
            heat["goals"] = [Goal(**it) for it in heat.get("goals", [])]
        return cls(data["machine"], [Heat(**heat) for heat in data["heats"]])
