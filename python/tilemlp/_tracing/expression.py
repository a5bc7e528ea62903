"""A formula in the language of a spec: built with Python's operators, evaluated, and printed."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

BUILT_INS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "softplus": functional.softplus,
    "mish": functional.mish,
}

# A constant is the second operand of min and max, which then have slope 1 at the bound.
_MEANINGS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
    "min": lambda a, b: a.minimum(b) if isinstance(b, Tensor) else torch.where(a > b, b, a),
    "max": lambda a, b: a.maximum(b) if isinstance(b, Tensor) else torch.where(a < b, b, a),
    **{name: getattr(torch, name) for name in ("exp", "log", "sqrt", "abs", "tanh", "erf")},
    "sigmoid": torch.sigmoid,
    **BUILT_INS,
}

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "^": 3}
_ATOM = 4

Value: TypeAlias = "Expression | float"


class Untraceable(Exception):
    """No formula states what the code does. The message says why, as in "it calls sin"."""


def _infix(op: str, reflected: bool = False) -> Callable[["Expression", Value], Value]:
    return lambda self, other: call(op, other, self) if reflected else call(op, self, other)


@dataclass(frozen=True, eq=False)
class Expression:
    """An operation on its operands or, without operands, the input that `op` names."""

    op: str
    operands: tuple[Value, ...] = ()

    __add__, __radd__ = _infix("+"), _infix("+", reflected=True)
    __sub__, __rsub__ = _infix("-"), _infix("-", reflected=True)
    __mul__, __rmul__ = _infix("*"), _infix("*", reflected=True)
    __truediv__, __rtruediv__ = _infix("/"), _infix("/", reflected=True)

    def nodes(self) -> list["Expression"]:
        """Each one once, after its operands."""
        found: dict[Expression, None] = {}

        def visit(value: Value) -> None:
            if isinstance(value, Expression) and value not in found:
                for operand in value.operands:
                    visit(operand)
                found[value] = None

        visit(self)
        return list(found)

    def constants(self) -> list[float]:
        operands = (operand for node in self.nodes() for operand in node.operands)
        return [operand for operand in operands if not isinstance(operand, Expression)]

    def evaluate(self, inputs: Mapping[str, Tensor]) -> Tensor:
        values: dict[Value, Tensor] = {}
        for node in self.nodes():
            operands = [values.get(operand, operand) for operand in node.operands]
            values[node] = _MEANINGS[node.op](*operands) if operands else inputs[node.op]
        return values[self]

    def as_lua(self, *parameters: str) -> str:
        """A Lua function, in which whatever is used twice is a local."""
        nodes = self.nodes()
        uses = Counter(operand for node in nodes for operand in node.operands)
        printed: dict[Expression, tuple[str, int]] = {}
        statements: list[str] = []

        def text(value: Value, least_precedence: int = 0) -> str:
            if isinstance(value, Expression):
                words, precedence = printed[value]
            else:
                words, precedence = repr(value).removesuffix(".0"), 2 if value < 0 else _ATOM
            return words if precedence >= least_precedence else f"({words})"

        for node in nodes:
            if precedence := _PRECEDENCE.get(node.op):
                left = text(node.operands[0], _ATOM if node.op == "^" else precedence)
                printed[node] = (
                    f"{left} {node.op} {text(node.operands[1], precedence + 1)}",
                    precedence,
                )
            elif node.operands:
                printed[node] = f"{node.op}({', '.join(map(text, node.operands))})", _ATOM
            else:
                printed[node] = node.op, _ATOM
            if node.operands and uses[node] > 1:
                name = f"v{len(statements) + 1}"
                statements.append(f"local {name} = {text(node)}; ")
                printed[node] = name, _ATOM
        return f"function({', '.join(parameters)}) {''.join(statements)}return {text(self)} end"


_NEUTRAL = {"+": 0.0, "-": 0.0, "*": 1.0, "/": 1.0, "^": 1.0, "min": torch.inf, "max": -torch.inf}
_COMMUTATIVE = ("+", "*", "min", "max")


def call(op: str, *operands: Value) -> Value:
    """Numbers alone give a number, and an operation that changes nothing is left out."""
    operands = tuple(one if isinstance(one, Expression) else float(one) for one in operands)
    if not any(isinstance(operand, Expression) for operand in operands):
        tensors = (torch.as_tensor(operand, dtype=torch.float64) for operand in operands)
        return float(_MEANINGS[op](*tensors))
    if op in _COMMUTATIVE and not isinstance(operands[0], Expression):
        operands = operands[::-1]
    if op in _NEUTRAL and operands[1] == _NEUTRAL[op]:
        return operands[0]
    return Expression(op, operands)


def substitute(value: Value, old: Expression, new: Value) -> Value:
    if not isinstance(value, Expression):
        return value
    replaced: dict[Value, Value] = {old: new}
    for node in value.nodes():
        if node is not old and any(operand in replaced for operand in node.operands):
            replaced[node] = call(node.op, *(replaced.get(one, one) for one in node.operands))
    return replaced.get(value, value)
