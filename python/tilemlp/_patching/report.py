"""What `patch` did, and what has run since."""

import re

from tilemlp._patching.forward import Forward, installed


class Report:
    """Print it for a summary.

    `generated` and `generic` list the patched modules, by the path that training would have taken
    when they were patched. `skipped` maps the name of each that was left alone to the reason.
    """

    def __init__(self) -> None:
        self.generated: list[str] = []
        self.generic: list[str] = []
        self.skipped: dict[str, str] = {}
        self._forwards: dict[str, Forward] = {}
        self._notes: dict[str, str] = {}

    @property
    def calls(self) -> dict[str, dict[str, int]]:
        """For each patched module, its forward passes so far: generated, generic and untiled."""
        return {
            name: {**one.calls, "generated": one.calls["generated"] + int(one.compiled_calls)}
            for name, one in self._forwards.items()
        }

    def _history(self, name: str, calls: dict[str, int]) -> str:
        forward = self._forwards[name]
        counts = ", ".join(f"{count} {path}" for path, count in calls.items() if count)
        history = f"calls: {counts}" if counts else "never ran"
        if forward.reason not in ("", self._notes[name]):
            history += f" ({forward.reason})"
        if installed(forward.module) is not forward:
            history += "; its forward has since been replaced"
        return history

    def __repr__(self) -> str:
        rows = [
            ("generated" if name in self.generated else "generic", name, self._notes[name], calls)
            for name, calls in self.calls.items()
        ]
        entries = [
            (path, name, f"{note}; {self._history(name, calls)}")
            for path, name, note, calls in rows
        ]
        entries += [("skipped", name, reason) for name, reason in self.skipped.items()]

        # Layers that differ only in their number share a line.
        groups: dict[tuple[str, str, str], list[str]] = {}
        for path, name, text in entries:
            groups.setdefault((path, re.sub(r"\b\d+\b", "*", name), text), []).append(name)
        lines = [
            f"tilemlp: {len(self.generated)} generated, {len(self.generic)} generic, "
            f"{len(self.skipped)} skipped" + ("" if rows else "; no MLP was patched")
        ]
        for (path, pattern, text), names in groups.items():
            title = f"{pattern} ({len(names)})" if len(names) > 1 else names[0] or "(the model)"
            lines.append(f"  {path:<9}  {title}: {text}")
        return "\n".join(lines)
