"""Qwen3-MoE: Qwen3 with a mixture of experts in all its layers, or in some."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gputensor import nn
from gputensor.models.config import Count, Depth, Flag, OptionalCount, require
from gputensor.models.decoder import FeedForward, NormedAttention
from gputensor.models.loading import register
from gputensor.models.mixture import Mixture, MixtureBlock, MixtureConfig, SparseFeedForward


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(MixtureConfig):
    """The options of `Qwen3Moe`, with the names and defaults that they have in transformers."""

    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"

    vocab_size: Count = 151936
    hidden_size: Count = 2048
    intermediate_size: Count = 6144
    num_hidden_layers: Depth = 24
    num_key_value_heads: OptionalCount = 4
    max_position_embeddings: Count = 32768
    attention_bias: Flag = False
    use_sliding_window: Flag = False
    num_experts: Count = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: Flag = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_enough(self.num_experts)
        dense = self.mlp_only_layers or []
        listed = isinstance(dense, list | tuple) and all(type(n) is int for n in dense)
        require("mlp_only_layers", dense, listed, "a list of ints")
        object.__setattr__(self, "mlp_only_layers", list(dense))

    @classmethod
    def _respelled(cls, options: dict[str, Any]) -> dict[str, Any]:
        if "num_local_experts" in options:
            options["num_experts"] = options.pop("num_local_experts")
        return super()._respelled(options)


class Qwen3MoeBlock(MixtureBlock):
    attention_class = NormedAttention

    def make_mlp(self, config: Qwen3MoeConfig, layer: int) -> nn.Module:
        if layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step:
            return FeedForward(config)
        return SparseFeedForward(config, config.num_experts, config.moe_intermediate_size)


@register
class Qwen3Moe(Mixture[Qwen3MoeConfig]):
    """Qwen3-MoE, with fresh weights, in training mode."""

    config_class = Qwen3MoeConfig
    _block_class = Qwen3MoeBlock
