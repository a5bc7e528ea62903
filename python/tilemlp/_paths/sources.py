"""Checks that a block's result depends on no trainable tensor but those that it lists."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Edge = tuple[Any, int]  # a node of autograd's graph, and the number of one of its results


def _edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _upstream(edges: Iterable[Edge], stops: set[Edge]) -> Iterator[Edge]:
    """Those edges and all that lead to them, but nothing behind one of `stops`."""
    pending, seen = list(edges), set()
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge not in seen:
            seen.add(edge)
            yield edge
            pending += [] if edge in stops else edge[0].next_functions


def require_listed(y: Tensor, sources: Sequence[Tensor]) -> None:
    """Else a gradient would silently be missing, or reach its tensor along two ways."""
    listed, behind = set(map(_edge, sources)), []
    for edge in _upstream([_edge(y)], listed):
        node = edge[0]
        if edge in listed:
            behind += node.next_functions
        elif hasattr(node, "variable"):
            raise RuntimeError(
                f"tilemlp: the block uses a tensor of shape {tuple(node.variable.shape)} that "
                "requires a gradient but is not among its parameters; list it in params, or "
                "register it on the module. Under FSDP1, pass a method of the module as the block"
            )
    if not listed.isdisjoint(_upstream(behind, listed)):
        raise RuntimeError(
            "tilemlp: one of the block's parameters was computed from another, whose gradient "
            "would count it twice; compute it inside the block instead"
        )
