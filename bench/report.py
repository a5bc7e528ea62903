"""The tables."""

from bench.results import (
    ERROR_RATIO,
    FLOOR,
    FP8_ERROR,
    FP8_FAST_FLOOR,
    MIB,
    Goal,
    Heat,
    Measurement,
    Run,
)


def cell(value: float | None, width: int, digits: int) -> str:
    return f"{'-':>{width}}" if value is None else f"{value:{width}.{digits}f}"


def mebibytes(size: float | None) -> float | None:
    return None if size is None else size / MIB


def entry_line(entry: Measurement, floor_ms: float | None) -> str:
    if entry.ms is None:
        return f" failed: {entry.failure.splitlines()[0][:100]}"
    spread = 100 * (max(entry.rounds_ms) - min(entry.rounds_ms)) / entry.ms
    return (
        cell(entry.ms, 9, 2)
        + cell(spread, 8, 0)
        + cell(entry.ms / floor_ms if floor_ms else None, 7, 3)
        + cell(mebibytes(entry.scratch), 8, 1)
        + cell(None if entry.fp8 else entry.error_ratio, 6, 2)
        + f" {entry.plan}".rstrip()
    )


def errors_text(errors: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_proj', '')} {error:.4f}" for name, error in errors.items())


def heat_table(heat: Heat) -> str:
    """`error` is the worst result's, as a multiple of the untiled layer's."""
    width = max(map(len, heat.entries), default=0)
    floor_ms = heat.entries.get(FP8_FAST_FLOOR if heat.suite == "fp8" else FLOOR, Measurement()).ms
    lines = [f"  {'':{width}}       ms spread% /floor     MiB error"]
    for name, entry in heat.entries.items():
        lines.append(f"  {name:{width}}{entry_line(entry, floor_ms)}")
        if entry.fp8 and entry.errors:
            lines.append(f"      relative errors: {errors_text(entry.errors)}")
        lines += [f"      {ms:8.3f} ms {calls:5}x {key[:110]}" for key, calls, ms in entry.kernels]
    return "\n".join(lines)


def goal_line(heat: Heat, goal: Goal) -> str:
    """Empty if the goal's contenders were not entered."""
    rival_name = goal.rival if isinstance(goal.rival, str) else heat.fastest(goal.rival)
    ours, rival = heat.entries.get(goal.ours), heat.entries.get(rival_name)
    if ours is None or rival is None:
        return ""
    versus = f"{goal.ours} / {rival_name}"
    if ours.ms is None or rival.ms is None:
        return f"  FAILED {versus}"
    limit = goal.scratch_bytes
    if goal.scratch_share and rival.scratch is not None:
        limit = goal.scratch_share * rival.scratch
    speedup = rival.ms / ours.ms
    fits = limit is None or (ours.scratch is not None and ours.scratch <= limit)
    ratio = f"speed {speedup:6.3f} >={cell(goal.speedup, 6, 3)}"
    scratch = cell(mebibytes(ours.scratch), 7, 1) + " <=" + cell(mebibytes(limit), 7, 1)
    verdict = "met   " if speedup >= (goal.speedup or 0) and fits else "MISSED"
    return f"  {verdict} {ratio} {scratch} MiB  {versus}"


def error_line(run: Run) -> str:
    ratios = [
        (entry.error_ratio, f"{name}; {heat.title}")
        for heat in run.heats
        for name, entry in heat.entries.items()
        if heat.suite != "cpu" and entry.error_ratio and not entry.fp8
        if entry.plan or name.startswith(("ours", "patched"))
    ]
    if not ratios:
        return ""
    worst, where = max(ratios)
    verdict = "met" if worst <= ERROR_RATIO else "MISSED"
    return f"{verdict}: our worst error is {worst:.2f} <= {ERROR_RATIO} times untiled ({where})"


def fp8_error_line(run: Run) -> str:
    errors = [
        (error, f"{result} of {name}; {heat.title}")
        for heat in run.heats
        for name, entry in heat.entries.items()
        if entry.fp8
        for result, error in entry.errors.items()
    ]
    if not errors:
        return ""
    worst, where = max(errors)
    verdict = "met" if worst <= FP8_ERROR else "MISSED"
    return f"{verdict}: our worst finite error in FP8 is {worst:.4f} <= {FP8_ERROR} ({where})"


def goal_table(run: Run) -> str:
    lines = []
    for heat in run.heats:
        if goals := [line for goal in heat.goals if (line := goal_line(heat, goal))]:
            lines += [f"{heat.suite}: {heat.shape}, {heat.title}", *goals]
    return "\n" + "\n".join(filter(None, [*lines, error_line(run), fp8_error_line(run)]))
