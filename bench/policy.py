"""How one of our contenders is planned."""

import re
from dataclasses import dataclass, fields
from typing import Any

KEEP_ALL = 2**63 - 1


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(?:([KMG])iB)?", text)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096 or 1.5GiB")
    return int(float(match[1]) * 1024 ** " KMG".index(match[2] or " "))


@dataclass(frozen=True)
class Policy:
    """Zero leaves the choice to the planner."""

    budget: int = 0
    rows: int = 0
    count: int = 0
    block: int = 0
    keep: int = 0
    path: str = "auto"

    def __post_init__(self) -> None:
        if sum(map(bool, (self.budget, self.rows, self.count))) > 1:
            raise ValueError("give only one of budget, rows and count")
        if self.path not in ("auto", "fused", "library"):
            raise ValueError(f"path is auto, fused or library, not {self.path!r}")

    @classmethod
    def parse(cls, text: str) -> "Policy":
        """From `auto`, or the likes of `rows=4096,block=2048` and `budget=1GiB,keep=all`."""
        keys = [field.name for field in fields(cls)]
        values: dict[str, Any] = {}
        for item in text.split(",") if text != "auto" else ():
            key, _, value = item.partition("=")
            if key not in keys:
                raise ValueError(f"unknown key {key!r}: expected one of {', '.join(keys)}")
            if key == "path":
                values[key] = value
            else:
                values[key] = KEEP_ALL if item == "keep=all" else parse_bytes(value)
        return cls(**values)
