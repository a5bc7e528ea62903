"""A lock that a forked child never finds held by a thread that the child does not have."""

import os
import threading
import time
import weakref

_PATIENCE = 2.0  # seconds for which a fork waits for calls that are under way

_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()
_held = threading.local()  # by the thread that is forking


class Lock:
    """Reentrant. Use it as `with lock.current:`, since a child gets a new one."""

    def __init__(self) -> None:
        self.current = threading.RLock()
        _locks.add(self)


def _before_fork() -> None:
    """OpenBLAS and Lua have locks of their own, which are free only between our calls."""
    deadline = time.monotonic() + _PATIENCE
    _held.locks = [
        lock.current
        for lock in list(_locks)
        if lock.current.acquire(timeout=max(0.0, deadline - time.monotonic()))
    ]


def _in_parent() -> None:
    for lock in _held.locks:
        lock.release()


def _in_child() -> None:
    for lock in _locks:
        lock.current = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
