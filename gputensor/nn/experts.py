"""The feed-forward layer of a mixture of experts."""

import math

from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DTypeLike
from gputensor.nn import init
from gputensor.nn.module import Module
from gputensor.nn.parameter import unwritten
from gputensor.ops.checks import as_size
from gputensor.ops.nn.experts import experts
from gputensor.tensors import FloatTensor, IntTensor


class Experts(Module):
    """SwiGLU experts, of which each token goes through a few.

    `gate_up_proj` is (num_experts, 2 · intermediate_size, hidden_size), with the gate's rows first,
    and `down_proj` is (num_experts, hidden_size, intermediate_size).
    """

    gate_up_proj: FloatTensor
    down_proj: FloatTensor

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_experts = count = as_size("Experts", "num_experts", num_experts, 1)
        self.hidden_size = hidden = as_size("Experts", "hidden_size", hidden_size, 1)
        self.intermediate_size = inner = as_size(
            "Experts", "intermediate_size", intermediate_size, 1
        )
        self.gate_up_proj = unwritten("Experts", (count, 2 * inner, hidden), device, dtype)
        self.down_proj = unwritten("Experts", (count, hidden, inner), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw each matrix as `Linear` does: uniformly from ±1 / √(its inputs)."""
        for weight in self.gate_up_proj, self.down_proj:
            bound = 1 / math.sqrt(weight.shape[-1])
            init.uniform_(weight, -bound, bound)

    def forward(
        self, input: FloatTensor, expert_ids: IntTensor, expert_weights: FloatTensor
    ) -> FloatTensor:
        """The sum of each token's experts, each times its weight.

        `input` is (..., hidden_size), and the other two are (..., k).
        """
        return experts(input, expert_ids, expert_weights, self.gate_up_proj, self.down_proj)

    def extra_repr(self) -> str:
        return f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}"
