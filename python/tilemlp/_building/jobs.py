"""Runs a recipe's commands, and leaves none of them running if the build ends early."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from tilemlp._building.toolchain import Command

_AT_ONCE = 2  # the target's source takes longer than all the others together
_POLL_SECONDS = 0.02


class Failure(Exception):
    """Its text is the command, and what that printed."""


class _Job(NamedTuple):
    command: Command
    process: "subprocess.Popen[bytes]"
    output: IO[bytes]

    def is_done(self) -> bool:
        code = self.process.poll()
        if code:
            self.output.seek(0)
            text = self.output.read().decode(errors="replace")[-4000:]
            ending = f"It was ended by a signal: {signal.strsignal(-code)}" if code < 0 else ""
            raise Failure(f"$ {shlex.join(self.command)}\n{text}{ending}")
        return code is not None


@contextlib.contextmanager
def _started(command: Command, folder: Path) -> Iterator[_Job]:
    """In a process group of its own, since what a compiler starts must end with it."""
    environment = os.environ | {"TMPDIR": str(folder)}
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            yield _Job(command, process, output)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def run(commands: Sequence[Command], folder: Path, while_waiting: Callable[[], None]) -> None:
    """The commands must be independent of each other."""
    waiting = list(commands)
    running: list[_Job] = []
    with contextlib.ExitStack() as jobs:
        while waiting or running:
            while waiting and len(running) < _AT_ONCE:
                running.append(jobs.enter_context(_started(waiting.pop(0), folder)))
            time.sleep(_POLL_SECONDS)
            while_waiting()
            running = [job for job in running if not job.is_done()]
