"""Llama, which is the plain decoder."""

from dataclasses import dataclass

from gputensor.models.config import Flag, Rate
from gputensor.models.decoder import Attention, Block, Decoder, DecoderConfig, FeedForward

# Stored pickles look for the layers' classes in this module.
__all__ = ["Attention", "Block", "FeedForward", "Llama", "LlamaConfig"]


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    """The options of `Llama`, named as in config.json. The default sizes are Llama 7B's.

    `num_key_value_heads` defaults to `num_attention_heads`, and `head_dim` to the width divided
    among the heads. `rope_scaling` is a dict whose `rope_type` is "linear", "llama3", "yarn" or
    "longrope".
    """

    model_type = "llama"
    architecture = "LlamaForCausalLM"
    _if_absent = (("bos_token_id", 1), ("eos_token_id", 2))

    attention_bias: Flag = False
    mlp_bias: Flag = False
    attention_dropout: Rate = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole_heads()


class Llama(Decoder[LlamaConfig]):
    """`Llama(config, dtype=None, device=None)`: a Llama with fresh weights, in training mode."""

    config_class = LlamaConfig
