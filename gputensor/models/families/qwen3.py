"""Qwen3: a norm on each head's query and key."""

from dataclasses import dataclass

from gputensor.models.config import Flag, OptionalCount
from gputensor.models.decoder import Block, Decoder, NormedAttention
from gputensor.models.families.qwen2 import QwenConfig
from gputensor.models.loading import register


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(QwenConfig):
    """The options of `Qwen3`, with the names and defaults that they have in transformers."""

    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"

    head_dim: OptionalCount = 128
    attention_bias: Flag = False


class Qwen3Block(Block):
    attention_class = NormedAttention


@register
class Qwen3(Decoder[Qwen3Config]):
    """Qwen3, with fresh weights, in training mode."""

    config_class = Qwen3Config
    _block_class = Qwen3Block
