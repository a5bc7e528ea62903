"""tilemlp.h through ctypes: a bundle's shared library, its contexts and plans, on raw pointers.

The structs and enums mirror the header field for field, and it documents them.
"""

from __future__ import annotations

import ctypes
import enum
import os
import pathlib
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

MAX_PARAMS = 16
MAX_WEIGHTS = 4
KEEP_SPEC = 0
KEEP_NONE = -1
KEEP_ALL = 2**63 - 1


class Code(enum.IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BAD_USAGE = 2
    TOO_SMALL = 3
    UNSUPPORTED = 4
    OUT_OF_MEMORY = 5
    DEVICE_ERROR = 6
    PEER_ERROR = 7
    TIMEOUT = 8


class Dtype(enum.IntEnum):
    NONE = 0
    FP32 = 1
    FP16 = 2
    BF16 = 3


class Param(enum.IntEnum):
    GATE = 0
    UP = 1
    GATE_UP = 2
    DOWN = 3
    GATE_BIAS = 4
    UP_BIAS = 5
    GATE_UP_BIAS = 6
    DOWN_BIAS = 7
    GATE_A = 8
    GATE_B = 9
    UP_A = 10
    UP_B = 11
    GATE_UP_A = 12
    GATE_UP_B = 13
    DOWN_A = 14
    DOWN_B = 15


class Path(enum.IntEnum):
    AUTO = 0
    FUSED = 1
    LIBRARY = 2


class TileKind(enum.IntEnum):
    SPEC = 0
    AUTO = 1
    BUDGET = 2
    ROWS = 3
    COUNT = 4


class Error(RuntimeError):
    """A status other than TILEMLP_OK."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(code, message)
        self.code = Code(code)
        self.message = message

    def __str__(self) -> str:
        return self.message


class Status(ctypes.Structure):
    _fields_ = (("code", c_int), ("message", ctypes.c_char * 252))


class Shape(ctypes.Structure):
    _fields_ = (("rows", c_int64), ("cols", c_int64))


class TilePolicy(ctypes.Structure):
    _fields_ = (("kind", c_int), ("value", c_int64))


class _Sized(ctypes.Structure):
    """TILEMLP_INIT: zeroed, but for its size and the fields given."""

    def __init__(self, **fields: Any) -> None:
        unknown = [name for name in fields if not hasattr(type(self), name)]
        if unknown:  # ctypes would take it for a Python attribute
            raise TypeError(f"{type(self).__name__} has no field {unknown[0]!r}")
        super().__init__(size=ctypes.sizeof(self), **fields)


class Config(_Sized):
    _fields_ = (
        ("size", c_size_t),
        ("dtype", c_int),
        ("shapes", Shape * MAX_PARAMS),
        ("intermediate", c_int64),
        ("multiprocessors", c_int32),
        ("tf32", c_bool),
    )


class ContextInfo(_Sized):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("target", c_char_p),
        ("fingerprint", ctypes.c_uint64),
        ("hidden", c_int64),
        ("intermediate", c_int64),
        ("dtype", c_int),
        ("shapes", Shape * MAX_PARAMS),
        ("why_not_fused", c_char_p),
    )


class PlanOptions(_Sized):
    _fields_ = (
        ("size", c_size_t),
        ("tokens", c_int64),
        ("tile", TilePolicy),
        ("block", c_int64),
        ("keep", c_int64),
        ("dx", c_int),
        ("grads", c_int * MAX_PARAMS),
        ("path", c_int),
        ("partial", c_bool),
        ("padding", ctypes.c_char * 7),
        ("lasting_carry", c_bool),
        ("routing_grad", c_int),
    )


class PlanInfo(_Sized):
    _fields_ = (
        ("size", c_size_t),
        ("workspace_bytes", c_int64),
        ("saved_bytes", c_int64),
        ("path", c_int),
        ("forward_rows", c_int64),
        ("rows", c_int64),
        ("tiles", c_int64),
        ("block", c_int64),
        ("blocks", c_int64),
        ("blocks_outer", c_bool),
        ("sum_bytes", c_int32),
        ("kept_rows", c_int64),
    )


class AdapterArgs(ctypes.Structure):
    _fields_ = (
        ("scales", ctypes.c_float * MAX_WEIGHTS),
        ("dropouts", ctypes.c_float * MAX_WEIGHTS),
        ("seed", ctypes.c_uint64),
        ("seed_offset", c_void_p),
        ("first_token", c_int64),
    )


class Nf4Scales(ctypes.Structure):
    _fields_ = (
        ("block", c_int32),
        ("absmax", c_void_p),
        ("nested_block", c_int32),
        ("nested_absmax", c_void_p),
        ("nested_code", c_void_p),
        ("offset", c_void_p),
    )


class Nf4Args(ctypes.Structure):
    _fields_ = (("scales", Nf4Scales * MAX_WEIGHTS),)


class Args(_Sized):
    """Pointers are plain integers, or None; the caller keeps their memory alive."""

    _fields_ = (
        ("size", c_size_t),
        ("x", c_void_p),
        ("y", c_void_p),
        ("dy", c_void_p),
        ("dx", c_void_p),
        ("weights", c_void_p * MAX_PARAMS),
        ("grads", c_void_p * MAX_PARAMS),
        ("add_dx", c_bool),
        ("add_grads", c_bool * MAX_PARAMS),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        ("saved", c_void_p),
        ("saved_bytes", c_int64),
        ("stream", c_void_p),
        ("has_tokens", c_bool),
        ("tokens", c_int64),
        ("carries", c_void_p * MAX_PARAMS),
        ("routing_indices", c_void_p),
        ("routing_weights", c_void_p),
        ("routing_grad", c_void_p),
        ("adapter", POINTER(AdapterArgs)),
        ("nf4", POINTER(Nf4Args)),
    )


def _raise_on_failure(status: Any, *_: Any) -> None:
    if status.code != Code.OK:
        raise Error(status.code, status.message.decode(errors="replace"))


class Library:
    """A bundle's lib<name>.so. Each holds its own runtime, so any number can be loaded."""

    def __init__(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        self.path = pathlib.Path(path).resolve()
        self.name = name or self.path.stem.removeprefix("lib")
        self.dll = ctypes.CDLL(str(self.path))
        handle, new_handle = c_void_p, POINTER(c_void_p)
        bind = self._bind
        self.config = bind(f"{self.name}_config", Config, c_int64)
        self.create = bind(f"{self.name}_create", Status, POINTER(Config), new_handle)
        self.describe = bind("tilemlp_context_describe", Status, handle, POINTER(ContextInfo))
        self.destroy = bind("tilemlp_destroy", None, handle)
        self.plan_create = bind(
            "tilemlp_plan_create", Status, handle, POINTER(PlanOptions), new_handle
        )
        self.plan_describe = bind("tilemlp_plan_describe", Status, handle, POINTER(PlanInfo))
        self.plan_destroy = bind("tilemlp_plan_destroy", None, handle)
        self.forward = bind("tilemlp_forward", Status, handle, POINTER(Args))
        self.backward = bind("tilemlp_backward", Status, handle, POINTER(Args))

    def _bind(self, symbol: str, result: Any, *arguments: Any) -> Callable[..., Any]:
        function: Any = self.dll[symbol]
        function.restype = result
        function.argtypes = arguments
        if result is Status:
            function.errcheck = _raise_on_failure
        return function


def _release_with(owner: object, release: Callable[..., Any], *arguments: Any) -> None:
    # Not at exit, when the CUDA context may be gone and the process frees everything anyway.
    weakref.finalize(owner, release, *arguments).atexit = False


class Context:
    """On a GPU, it belongs to the device that is current. `config` defaults to the spec's own."""

    def __init__(self, library: Library, config: Config | None = None) -> None:
        self.library = library
        self.handle = c_void_p()
        library.create(library.config(0) if config is None else config, byref(self.handle))
        _release_with(self, library.destroy, self.handle)
        self.info = ContextInfo()
        library.describe(self.handle, self.info)

    @property
    def shapes(self) -> dict[Param, tuple[int, int]]:
        """The parameters that the spec has and does not tie."""
        shapes = {param: self.info.shapes[param] for param in Param}
        return {param: (shape.rows, shape.cols) for param, shape in shapes.items() if shape.rows}


def _destroy_plan(context: Context, handle: c_void_p) -> None:
    context.library.plan_destroy(handle)


class Plan:
    def __init__(self, context: Context, options: PlanOptions) -> None:
        self.context = context
        self.handle = c_void_p()
        context.library.plan_create(context.handle, options, byref(self.handle))
        # The finalizer holds the context, which so outlives the plan even in a collected cycle.
        _release_with(self, _destroy_plan, context, self.handle)
        self.info = PlanInfo()
        context.library.plan_describe(self.handle, self.info)

    def forward(self, args: Args) -> None:
        self.context.library.forward(self.handle, args)

    def backward(self, args: Args) -> None:
        self.context.library.backward(self.handle, args)
