"""What `patch` did, and what has run since."""

import re
from collections import Counter

from tilemlp._patching.replacement import Replacement, installed

_PATHS = ("untiled", "generic", "generated")  # from worst to best
_NOTHING_FOUND = "no module holds the two or three linear layers of an MLP"


class Report:
    """Print it for a summary, which counts each MLP under the worst path that it has taken.

    `generated` and `generic` list the patched modules, by the path that training would have taken
    when they were patched. `skipped` maps the name of each that was left alone to the reason.
    """

    def __init__(self) -> None:
        self.generated: list[str] = []
        self.generic: list[str] = []
        self.skipped: dict[str, str] = {}
        self._forwards: dict[str, Replacement] = {}
        self._notes: dict[str, str] = {}

    @property
    def calls(self) -> dict[str, dict[str, int]]:
        """For each patched module, its forward passes so far: generated, generic and untiled."""
        return {
            name: {**one.calls, "generated": one.calls["generated"] + int(one.compiled_calls)}
            for name, one in self._forwards.items()
        }

    def _standing(self, name: str, calls: dict[str, int], has_run: bool) -> str:
        """Until some module has run, the path that `patch` expects."""
        forward = self._forwards[name]
        if taken := [path for path in _PATHS if calls[path]]:
            return taken[0]
        if installed(forward.module) is not forward:
            return "replaced"
        if has_run:
            return "unused"
        return "generated" if name in self.generated else "generic"

    def _history(self, name: str, calls: dict[str, int]) -> str:
        forward = self._forwards[name]
        counts = ", ".join(f"{count} {path}" for path, count in calls.items() if count)
        history = f"calls: {counts}" if counts else "never ran"
        if forward.short_calls:
            history += f", of which {forward.short_calls} decoded one token by its own forward"
        if forward.reason not in ("", self._notes[name]):
            history += f" ({forward.reason})"
        if forward.policy.keep > 0 and calls["generic"]:
            history += "; keep has no effect on the generic path"
        if forward.is_keep_in_vain and int(forward.compiled_calls):
            history += "; keep has no effect inside a compiled checkpoint"
        if installed(forward.module) is not forward:
            history += "; its forward has since been replaced"
        return history

    def _headline(self, counts: Counter[str]) -> str:
        shown = ["generated", "generic"]
        shown += [word for word in ("untiled", "replaced", "unused") if counts[word]]
        headline = "tilemlp: " + ", ".join(f"{counts[word]} {word}" for word in [*shown, "skipped"])
        if not self._forwards:
            return f"{headline}; no MLP was patched" + ("" if counts else f": {_NOTHING_FOUND}")
        return headline

    def __repr__(self) -> str:
        every = self.calls
        has_run = any(any(calls.values()) for calls in every.values())
        entries = [
            (
                self._standing(name, calls, has_run),
                name,
                f"{self._notes[name]}; {self._history(name, calls)}",
            )
            for name, calls in every.items()
        ]
        entries += [("skipped", name, reason) for name, reason in self.skipped.items()]

        # Layers that differ only in their number share a line.
        groups: dict[tuple[str, str, str], list[str]] = {}
        for standing, name, text in entries:
            groups.setdefault((standing, re.sub(r"\b\d+\b", "*", name), text), []).append(name)
        lines = [self._headline(Counter(standing for standing, _, _ in entries))]
        for (standing, pattern, text), names in groups.items():
            title = f"{pattern} ({len(names)})" if len(names) > 1 else names[0] or "(the model)"
            lines.append(f"  {standing:<9}  {title}: {text}")
        return "\n".join(lines)
