"""The C locale for one thread. Lua prints numbers and changes case by the locale, and a trainer may
have set any, which its other threads must go on seeing."""

import contextlib
import ctypes
from collections.abc import Iterator

_libc = ctypes.CDLL(None)
_libc.newlocale.restype = _libc.uselocale.restype = ctypes.c_void_p
_libc.uselocale.argtypes = [ctypes.c_void_p]

# A category that the mask, 0, does not name comes from the C locale.
_C = _libc.newlocale(0, b"C", None)


@contextlib.contextmanager
def in_c_locale() -> Iterator[None]:
    before = _libc.uselocale(_C)
    try:
        yield
    finally:
        _libc.uselocale(before)
