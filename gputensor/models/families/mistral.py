"""Mistral: one sliding window for all layers."""

from dataclasses import dataclass

from gputensor.models.config import Count, OptionalCount
from gputensor.models.decoder import Decoder, WindowConfig
from gputensor.models.loading import register


@dataclass(frozen=True, kw_only=True)
class MistralConfig(WindowConfig):
    """The options of `Mistral`, with the names and defaults that they have in transformers."""

    model_type = "mistral"
    architecture = "MistralForCausalLM"
    _if_absent = (("bos_token_id", 1), ("eos_token_id", 2))

    intermediate_size: Count = 14336
    num_key_value_heads: OptionalCount = 8
    max_position_embeddings: Count = 131072


@register
class Mistral(Decoder[MistralConfig]):
    """Mistral, with fresh weights, in training mode."""

    config_class = MistralConfig
