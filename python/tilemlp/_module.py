"""A ready-made MLP, for people who write their own model."""

import torch
from torch import Tensor, nn

from tilemlp._patching.patch import patch
from tilemlp._policy import Size
from tilemlp._tracing.expression import BUILT_INS


class MLP(nn.Module):
    """An ordinary MLP with Llama's parameter names, born patched. The options are `patch`'s."""

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        activation: str = "silu",
        *,
        gated: bool = True,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        budget: Size | None = None,
        rows: int | None = None,
        count: int | None = None,
        keep: Size | None = None,
        compute: str | None = None,
    ) -> None:
        super().__init__()
        if activation not in BUILT_INS:
            names = ", ".join(BUILT_INS)
            raise ValueError(f"tilemlp: activation must be one of {names}, not {activation!r}")
        if min(hidden, intermediate) < 1:
            raise ValueError(f"tilemlp: sizes must be positive, not {hidden} and {intermediate}")
        self.activation = activation
        self.gate_proj = nn.Linear(hidden, intermediate, bias, device, dtype) if gated else None
        self.up_proj = nn.Linear(hidden, intermediate, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate, hidden, bias, device, dtype)
        patch(self, budget=budget, rows=rows, count=count, keep=keep, compute=compute)

    def forward(self, x: Tensor) -> Tensor:
        activation = BUILT_INS[self.activation]
        if self.gate_proj is None:
            return self.down_proj(activation(self.up_proj(x)))
        return self.down_proj(activation(self.gate_proj(x)) * self.up_proj(x))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
