"""Phi-3 and Phi-4: joined projections, long RoPE, and heads that may be rotated in part."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gputensor import nn
from gputensor.models.attention import Context, split_heads
from gputensor.models.config import Count, OptionalCount, Positive, Rate, require_supported
from gputensor.models.decoder import Attention, Block, Decoder, Heads, WindowConfig
from gputensor.models.loading import register
from gputensor.models.rotary import ORIGINAL, Rotation, rotate
from gputensor.nn import functional as F
from gputensor.ops.indexing.views import split
from gputensor.tensors import FloatTensor


@dataclass(frozen=True, kw_only=True)
class Phi3Config(WindowConfig):
    """The options of `Phi3`, with the names and defaults that they have in transformers."""

    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    _if_absent = (("bos_token_id", 1), ("eos_token_id", 32000), ("pad_token_id", 32000))

    vocab_size: Count = 32064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: OptionalCount = None
    partial_rotary_factor: Rate = 1.0
    resid_pdrop: Rate = 0.0

    def __post_init__(self) -> None:
        if isinstance(rope := self.rope_scaling, Mapping):
            kind = rope.get("rope_type", rope.get("type", "default"))
            require_supported("rope_type", kind, ("default", "longrope", "su", "yarn"))
            if kind != "default":  # the first Phi-3 files have other names for long RoPE
                named = {"rope_type": "longrope", ORIGINAL: self.original_max_position_embeddings}
                object.__setattr__(self, "rope_scaling", {**rope, **named})
        super().__post_init__()

    @classmethod
    def _respelled(cls, options: dict[str, Any]) -> dict[str, Any]:
        # The hub's folders name a copy of the code that transformers has since taken in.
        code = options.get("auto_map")
        named = code.get("AutoModelForCausalLM") if isinstance(code, Mapping) else None
        if str(named).endswith("modeling_phi3.Phi3ForCausalLM"):
            del options["auto_map"]
        return super()._respelled(options)


class Phi3Attention(Attention):
    def build(self, config: Any, query_width: int, key_width: int) -> None:
        self.query_heads = config.num_attention_heads
        self.o_proj = nn.Linear(query_width, config.hidden_size, bias=False)
        self.qkv_proj = nn.Linear(config.hidden_size, query_width + 2 * key_width, bias=False)

    def heads(self, x: FloatTensor, rotation: Rotation | None) -> Heads:
        joined = split_heads(self.qkv_proj(x), self.head_dim)
        shared = (joined.shape[1] - self.query_heads) // 2
        query, key, value = split(joined, [self.query_heads, shared, shared], 1)
        return rotate(query, rotation), rotate(key, rotation), value


class Phi3FeedForward(nn.Module):
    def __init__(self, config: Phi3Config) -> None:
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: FloatTensor) -> FloatTensor:
        return self.down_proj(F.swiglu(*self.gate_up_proj(x).chunk(2, -1)))


class Phi3Block(Block):
    attention_class = Phi3Attention
    mlp_class = Phi3FeedForward

    def __init__(self, config: Phi3Config, layer: int) -> None:
        super().__init__(config, layer)
        self.drop = nn.Dropout(config.resid_pdrop)

    def forward(self, x: FloatTensor, rotation: Rotation | None, context: Context) -> FloatTensor:
        x = x + self.drop(self.self_attn(self.input_layernorm(x), rotation, context))
        return x + self.drop(self.mlp(self.post_attention_layernorm(x)))


@register
class Phi3(Decoder[Phi3Config]):
    """Phi-3 or Phi-4, with fresh weights, in training mode."""

    config_class = Phi3Config
    _block_class = Phi3Block
