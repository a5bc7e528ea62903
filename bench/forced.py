"""`tilemlp.patch` as on a card without the fused kernels. It has no option that does that."""

import functools
from typing import Any
from unittest import mock

from tilemlp import _capi as capi
from tilemlp._paths import kernels

from bench.ours import Patched
from bench.problem import Problem, Results
from bench.results import Measurement


class LibraryKernels(kernels.Kernels):
    def _path_for(self, tokens: int, grads: kernels.GradTypes) -> capi.Path:
        return capi.Path.LIBRARY


class PatchedOnLibrary(Patched):
    def __init__(self, problem: Problem, **options: Any) -> None:
        super().__init__(problem, False, **options)
        self._open = functools.cache(LibraryKernels)
        self._own_kernels = mock.patch.multiple(kernels, _open=self._open, _checked={})

    def step(self) -> Results:
        with self._own_kernels:
            return super().step()

    def admit(self, record: Measurement) -> None:
        super().admit(record)
        if not self._open.cache_info().currsize:
            raise RuntimeError("it is not on the library path")
