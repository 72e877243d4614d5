"""The decoder with a mixture of experts: routing, the load-balancing loss, and experts in files."""

import re
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from gputensor import nn
from gputensor.core.dtypes import i64
from gputensor.models.attention import Context
from gputensor.models.config import Count, Flag, NotNegative, require
from gputensor.models.decoder import Block, Decoder, WindowConfig
from gputensor.models.inputs import without_padding
from gputensor.models.rotary import Rotation
from gputensor.nn import functional as F
from gputensor.nn.parameter import unwritten
from gputensor.ops.pointwise.elementwise import upcast
from gputensor.tensors import BoolTensor, FloatTensor, IntTensor
from gputensor.tensors.joining import stack
from gputensor.tensors.ranges import arange

# Each token's probability of every expert, and the experts that it went to.
Routing = tuple[FloatTensor, IntTensor]


@dataclass(frozen=True, kw_only=True)
class MixtureConfig(WindowConfig):
    """`output_router_logits` turns the load-balancing loss on, as it does in transformers."""

    num_experts_per_tok: Count = 2
    output_router_logits: Flag = False
    router_aux_loss_coef: NotNegative = 0.001

    # Fields in some families.
    norm_topk_prob = True
    router_jitter_noise = 0.0

    def _require_enough(self, experts: int) -> None:
        chosen = self.num_experts_per_tok
        require("num_experts_per_tok", chosen, chosen <= experts, f"at most the {experts} experts")


class Router(nn.Module):
    """It is no `nn.Linear`, so that LoRA and quantizing leave it alone, as peft does."""

    def __init__(self, experts: int, width: int, std: float) -> None:
        self.weight, self.std = unwritten("Router", (experts, width), None, None), std

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)

    def forward(self, x: FloatTensor) -> FloatTensor:
        return upcast(F.linear(x, self.weight)).softmax(-1)


class SparseFeedForward(nn.Module):
    def __init__(self, config: MixtureConfig, experts: int, inner: int) -> None:
        self.top_k, self.normalized = config.num_experts_per_tok, config.norm_topk_prob
        self.jitter, self.std = config.router_jitter_noise, config.initializer_range
        self.gate = Router(experts, config.hidden_size, self.std)
        self.experts = nn.Experts(experts, config.hidden_size, inner)

    def reset_parameters(self) -> None:
        for parameter in self.experts.parameters():
            nn.init.normal_(parameter, std=self.std)

    def forward(self, x: FloatTensor) -> tuple[FloatTensor, Routing]:
        if self.jitter and self.training:
            x = x * x.rand_like(1 - self.jitter, 1 + self.jitter)
        probabilities = self.gate(x)
        weights, chosen = probabilities.topk(self.top_k)
        if self.normalized:
            weights = weights / weights.sum(-1, keepdim=True)
        return self.experts(x, chosen, weights), (probabilities, chosen)


class MixtureBlock(Block):
    """It returns its routing, since a block that is recomputed may store nothing outside itself."""

    def forward(
        self, x: FloatTensor, rotation: Rotation | None, context: Context
    ) -> tuple[FloatTensor, Routing | None]:
        x = x + self.self_attn(self.input_layernorm(x), rotation, context)
        out = self.mlp(self.post_attention_layernorm(x))
        out, routing = out if isinstance(out, tuple) else (out, None)
        return x + out, routing


def balancing_loss(routings: list[Routing], unpadded: BoolTensor) -> FloatTensor:
    """experts * Σ (an expert's share of the tokens) * (its mean probability), over all layers."""
    first = routings[0][0]
    experts = arange(first.shape[-1], dtype=i64, device=first.device)
    counted: FloatTensor = unpadded.unsqueeze(-1).cast(first.dtype)
    tokens, mass = [], []
    for probabilities, chosen in routings:
        went = (chosen.unsqueeze(-1) == experts).any(-2).cast(first.dtype)
        tokens.append((went * counted).flatten(0, 1).sum(0))
        mass.append((probabilities * counted).flatten(0, 1).sum(0))
    rows = (counted.sum_all() * len(routings)).clamp(min=1)
    shares, means = (stack(sums, 0).sum(0) / rows for sums in (tokens, mass))
    return (shares * means).sum_all() * len(experts)


M = TypeVar("M", bound=MixtureConfig)


class Mixture(Decoder[M]):
    # What files call the feed-forward layer, and each expert's gate, up and down projections.
    _stored_mlp: ClassVar[str] = "mlp"
    _stored_projections: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")

    def run_layers(self, ids: IntTensor, positions: IntTensor, context: Context) -> FloatTensor:
        return self._routed(ids, positions, context)[0]

    def run_with_auxiliary_loss(
        self, ids: IntTensor, positions: IntTensor, context: Context, targets: IntTensor
    ) -> tuple[FloatTensor, FloatTensor | None]:
        if not self.config.output_router_logits:
            return self.run_layers(ids, positions, context), None
        hidden, routings = self._routed(ids, positions, context)
        if not routings:
            return hidden, None
        unpadded = without_padding(targets.reshape(ids.shape), context)
        return hidden, balancing_loss(routings, unpadded) * self.config.router_aux_loss_coef

    def _routed(
        self, ids: IntTensor, positions: IntTensor, context: Context
    ) -> tuple[FloatTensor, list[Routing]]:
        x, routings = self._embedded(ids), []
        for block, rotation in zip(self.layers, self._rotations(positions, context, x.dtype)):
            x, routing = block(x, rotation, context)
            if routing and self.config.output_router_logits:
                routings.append(routing)
        return self.norm(x), routings

    def stored_parts(self, name: str, tensor: FloatTensor) -> dict[str, FloatTensor]:
        name = name.replace(".mlp.", f".{self._stored_mlp}.")
        if not (found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            return {name: tensor}
        names = self._stored_projections[2:] if found[2] == "down" else self._stored_projections[:2]
        return {
            f"{found[1]}.{number}.{projection}.weight": part
            for number, expert in enumerate(tensor)
            for projection, part in zip(names, expert.chunk(len(names), 0))
        }
