"""OLMo 2: norms after the sublayers, and over all heads' queries and keys at once."""

from dataclasses import dataclass
from typing import Any

from gputensor import nn
from gputensor.models.attention import Context, split_heads
from gputensor.models.config import Count, Flag, Positive, Rate
from gputensor.models.decoder import Attention, Decoder, DecoderConfig, FeedForward, Heads
from gputensor.models.loading import register
from gputensor.models.recomputation import TransformerBlock
from gputensor.models.rotary import Rotation, rotate
from gputensor.tensors import FloatTensor


@dataclass(frozen=True, kw_only=True)
class Olmo2Config(DecoderConfig):
    """The options of `Olmo2`, with the names and defaults that they have in transformers."""

    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"
    _if_absent = (("eos_token_id", 50279), ("pad_token_id", 1))

    vocab_size: Count = 50304
    rms_norm_eps: Positive = 1e-5
    attention_bias: Flag = False
    attention_dropout: Rate = 0.0


class Olmo2Attention(Attention):
    def build(self, config: Any, query_width: int, key_width: int) -> None:
        super().build(config, query_width, key_width)
        self.q_norm = nn.RMSNorm(query_width, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(key_width, config.rms_norm_eps)

    def heads(self, x: FloatTensor, rotation: Rotation | None) -> Heads:
        query = rotate(split_heads(self.q_norm(self.q_proj(x)), self.head_dim), rotation)
        key = rotate(split_heads(self.k_norm(self.k_proj(x)), self.head_dim), rotation)
        return query, key, split_heads(self.v_proj(x), self.head_dim)


class Olmo2Block(TransformerBlock):
    def __init__(self, config: Olmo2Config, layer: int) -> None:
        self.self_attn = Olmo2Attention(config, layer)
        self.mlp = FeedForward(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_feedforward_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: FloatTensor, rotation: Rotation | None, context: Context) -> FloatTensor:
        x = x + self.post_attention_layernorm(self.self_attn(x, rotation, context))
        return x + self.post_feedforward_layernorm(self.mlp(x))


@register
class Olmo2(Decoder[Olmo2Config]):
    """OLMo 2, with fresh weights, in training mode."""

    config_class = Olmo2Config
    _block_class = Olmo2Block
