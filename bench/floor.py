"""The floor: a step's products on the vendor's BLAS, and nothing else.

A gated layer has 11 if it is tiled, and 9 if it is not and so recomputes nothing.
"""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from bench.contender import Contender
from bench.problem import Problem
from bench.results import Measurement

ROWS = 8192
E4M3 = torch.float8_e4m3fn

Multiply = Callable[[Tensor, Tensor, Tensor], object]  # left, right, out


def torch_multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    torch.mm(left, right, out=out)


def sgemm_of(library: ctypes.CDLL) -> Multiply:
    """The very sgemm that a cpu bundle links to; PyTorch has another."""
    row_major, plain, transposed = 101, 111, 112
    integer, scalar, pointer = ctypes.c_int, ctypes.c_float, ctypes.c_void_p
    sgemm = library["cblas_sgemm"]
    sgemm.restype = None
    operand = (pointer, integer)
    sgemm.argtypes = (*(integer,) * 6, scalar, *operand, *operand, scalar, *operand)

    def multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
        orders = [plain if matrix.stride(1) == 1 else transposed for matrix in (left, right)]
        a, b, c = ((matrix.data_ptr(), max(matrix.stride())) for matrix in (left, right, out))
        sgemm(row_major, *orders, *out.shape, left.shape[1], 1, *a, *b, 0, *c)

    return multiply


class Floor(Contender):
    def __init__(
        self, problem: Problem, multiply: Multiply = torch_multiply, tiled: bool = True
    ) -> None:
        self.problem, self.multiply = problem, multiply
        weights = {name: weight.detach() for name, weight in problem.layer.named_parameters()}
        names = [name for name in ("gate_proj.weight", "up_proj.weight") if name in weights]
        down, outputs = weights["down_proj.weight"], problem.outputs
        rows = min(ROWS, problem.tokens) if tiled else problem.tokens
        buffers = down.new_empty(len(names) + 1, rows, down.shape[1])

        # Each projection stands in for its own gradient, and the last for the activation.
        forward, backward = [], []
        tensors = (problem.x, problem.dy, outputs["y"], outputs["dx"])
        for x, dy, y, dx in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            *pres, value_grad = buffers[:, : len(x)]
            pairs = list(zip(names, pres, strict=True))
            project = [(x, weights[name].T, pre) for name, pre in pairs]
            forward += [*project, (pres[-1], down.T, y)]
            backward += [*(project if tiled else []), (dy, down, value_grad)]
            backward += [(pre, weights[name], dx) for name, pre in pairs]
            backward += [(pre.T, x, outputs[name]) for name, pre in pairs]
            backward += [(dy.T, pres[-1], outputs["down_proj.weight"])]
        self.products = forward + backward

    def step(self) -> None:
        for product in self.products:
            self.multiply(*product)

    def admit(self, record: Measurement) -> None:
        self.step()


class Fp8Floor(Floor):
    """The same products on operands that were cast and transposed beforehand, for free."""

    def __init__(self, problem: Problem, fast_sums: bool) -> None:
        super().__init__(problem)
        self.step()  # a card's clock depends on the data, so the operands must be real ones
        copies: dict[object, Tensor] = {}

        def cast(matrix: Tensor) -> Tensor:
            key = (matrix.data_ptr(), matrix.shape, matrix.stride())
            if key not in copies:
                scaled = matrix.float() * (torch.finfo(E4M3).max / matrix.abs().max().item())
                copies[key] = scaled.contiguous().to(E4M3)
            return copies[key]

        one = torch.ones((), device=problem.device)

        def multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
            torch._scaled_mm(
                left, right, one, one, out_dtype=out.dtype, use_fast_accum=fast_sums, out=out
            )

        self.products = [(cast(left), cast(right.T).T, out) for left, right, out in self.products]
        self.multiply = multiply
