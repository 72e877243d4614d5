"""Qwen2 and Qwen2.5: biases on the queries, keys and values."""

from dataclasses import dataclass
from typing import Any

from gputensor import nn
from gputensor.models.config import Count, Flag, OptionalCount, Size
from gputensor.models.decoder import Attention, Block, Decoder, LayerTypesConfig
from gputensor.models.loading import register


@dataclass(frozen=True, kw_only=True)
class QwenConfig(LayerTypesConfig):
    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: OptionalCount = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: Flag = False
    max_window_layers: Size = 28

    def _slides(self, layer: int) -> bool:
        return layer >= self.max_window_layers


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(QwenConfig):
    """The options of `Qwen2`, with the names and defaults that they have in transformers."""

    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"


class Qwen2Attention(Attention):
    def build(self, config: Any, query_width: int, key_width: int) -> None:
        self.q_proj = nn.Linear(config.hidden_size, query_width)
        self.k_proj = nn.Linear(config.hidden_size, key_width)
        self.v_proj = nn.Linear(config.hidden_size, key_width)
        self.o_proj = nn.Linear(query_width, config.hidden_size, bias=False)


class Qwen2Block(Block):
    attention_class = Qwen2Attention


@register
class Qwen2(Decoder[Qwen2Config]):
    """Qwen2 or Qwen2.5, with fresh weights, in training mode."""

    config_class = Qwen2Config
    _block_class = Qwen2Block
