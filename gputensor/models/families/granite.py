"""Granite: Llama with constant factors on the embeddings, scores, residuals and logits."""

from dataclasses import dataclass
from typing import Any

from gputensor.models.attention import Context
from gputensor.models.config import Flag, Positive, Rate
from gputensor.models.decoder import Block, Decoder, DecoderConfig
from gputensor.models.loading import register
from gputensor.models.rotary import Rotation
from gputensor.tensors import FloatTensor, IntTensor


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(DecoderConfig):
    """The options of `Granite`, with the names and defaults that they have in transformers."""

    model_type = "granite"
    architecture = "GraniteForCausalLM"
    _if_absent = (("bos_token_id", 1), ("eos_token_id", 2))

    attention_bias: Flag = False
    mlp_bias: Flag = False
    attention_dropout: Rate = 0.0
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def _attention_options(self, layer: int) -> dict[str, Any]:
        return {"scale": self.attention_multiplier}


class GraniteBlock(Block):
    def __init__(self, config: GraniteConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.multiplier = config.residual_multiplier

    def forward(self, x: FloatTensor, rotation: Rotation | None, context: Context) -> Any:
        x = x + self.self_attn(self.input_layernorm(x), rotation, context) * self.multiplier
        return x + self.mlp(self.post_attention_layernorm(x)) * self.multiplier


@register
class Granite(Decoder[GraniteConfig]):
    """Granite, with fresh weights, in training mode."""

    config_class = GraniteConfig
    _block_class = GraniteBlock

    def build(self, config: GraniteConfig) -> None:
        super().build(config)
        self.head_input_scale = 1 / config.logits_scaling

    def _embedded(self, ids: IntTensor) -> FloatTensor:
        return self.embed_tokens(ids) * self.config.embedding_multiplier
