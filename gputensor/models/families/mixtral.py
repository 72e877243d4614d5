"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import dataclass
from typing import Any

from gputensor.models.config import Count, OptionalCount, Positive, Rate
from gputensor.models.loading import register
from gputensor.models.mixture import Mixture, MixtureBlock, MixtureConfig, SparseFeedForward


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(MixtureConfig):
    """The options of `Mixtral`, with the names and defaults that they have in transformers."""

    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    _if_absent = (("bos_token_id", 1), ("eos_token_id", 2))

    intermediate_size: Count = 14336
    num_key_value_heads: OptionalCount = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    sliding_window: OptionalCount = None
    num_local_experts: Count = 8
    router_jitter_noise: Rate = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_enough(self.num_local_experts)

    @classmethod
    def _respelled(cls, options: dict[str, Any]) -> dict[str, Any]:
        if "num_experts" in options:
            options["num_local_experts"] = options.pop("num_experts")
        return super()._respelled(options)


class MixtralBlock(MixtureBlock):
    def make_mlp(self, config: MixtralConfig, layer: int) -> SparseFeedForward:
        return SparseFeedForward(config, config.num_local_experts, config.intermediate_size)


@register
class Mixtral(Mixture[MixtralConfig]):
    """Mixtral, with fresh weights, in training mode."""

    config_class = MixtralConfig
    _block_class = MixtralBlock
    _stored_mlp = "block_sparse_moe"
    _stored_projections = ("w1", "w3", "w2")
