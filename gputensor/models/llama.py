"""Llama: RMS norms, rotary positions, grouped key-value heads and a gated feed-forward layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gputensor import nn
from gputensor.models import rotary
from gputensor.models.attention import Cache, attend, split_heads
from gputensor.models.config import (
    Config,
    Count,
    Depth,
    Flag,
    OptionalCount,
    Positive,
    Rate,
    require,
)
from gputensor.models.language_model import LanguageModel
from gputensor.nn import functional as F
from gputensor.tensors import FloatTensor, IntTensor

Rotation = tuple[FloatTensor, FloatTensor]


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    """The options of `Llama`, named as in config.json. The default sizes are Llama 7B's.

    `num_key_value_heads` defaults to `num_attention_heads`, and `head_dim` to the width divided
    among the heads. `rope_scaling` is a dict whose `rope_type` is "linear" or "llama3".
    """

    model_type = "llama"
    architecture = "LlamaForCausalLM"
    _fixed = (
        ("hidden_act", ("silu", "swish")),
        ("partial_rotary_factor", (1, None)),
        ("rope_interleaved", (False,)),
    )

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Count = 32
    num_key_value_heads: OptionalCount = None
    head_dim: OptionalCount = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    tie_word_embeddings: Flag = False
    attention_bias: Flag = False
    mlp_bias: Flag = False
    attention_dropout: Rate = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        heads, width, pad = self.num_attention_heads, self.hidden_size, self.pad_token_id
        shared, size = self._key_value_heads, self._head_dim
        require("hidden_size", width, width % heads == 0, f"a multiple of the {heads} heads")
        require("num_key_value_heads", shared, heads % shared == 0, f"a divisor of {heads}")
        require("head_dim", size, size % 2 == 0, "even")
        in_range = pad is None or -self.vocab_size <= pad < self.vocab_size
        require("pad_token_id", pad, in_range, f"within the vocabulary of {self.vocab_size}")
        scaling = rotary.checked_scaling(self.rope_scaling, self.max_position_embeddings)
        object.__setattr__(self, "rope_scaling", scaling)

    @property
    def _key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that transformers reads."""
        # Other readers take an absent size for its default, but not a null one.
        derived = ("head_dim", "num_key_value_heads")
        return {k: v for k, v in super().to_dict().items() if not (k in derived and v is None)}

    @classmethod
    def _respelled(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = {"bos_token_id": 1, "eos_token_id": 2, **options}
        # Newer files have rope_parameters, which is rope_scaling with rope_theta inside it.
        newer = options.pop("rope_parameters", None)
        rope = options["rope_scaling"] = options.get("rope_scaling") or newer
        if isinstance(rope, Mapping):
            rope = options["rope_scaling"] = dict(rope)
            if "rope_theta" in rope:
                options["rope_theta"] = rope.pop("rope_theta")
            context = "original_max_position_embeddings"
            if context in options and rope.get("rope_type", rope.get("type")) == "llama3":
                rope[context] = options.pop(context)
        return options


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        self.layer, self.head_dim = layer, config._head_dim
        self.dropout_p = config.attention_dropout
        width, bias = config.hidden_size, config.attention_bias
        query_width = config.num_attention_heads * self.head_dim
        key_width = config._key_value_heads * self.head_dim
        self.q_proj = nn.Linear(width, query_width, bias)
        self.k_proj = nn.Linear(width, key_width, bias)
        self.v_proj = nn.Linear(width, key_width, bias)
        self.o_proj = nn.Linear(query_width, width, bias)

    def forward(self, x: FloatTensor, rotation: Rotation, cache: Cache | None) -> FloatTensor:
        query = F.rope(split_heads(self.q_proj(x), self.head_dim), *rotation)
        key = F.rope(split_heads(self.k_proj(x), self.head_dim), *rotation)
        value = split_heads(self.v_proj(x), self.head_dim)
        dropout_p = self.dropout_p if self.training else 0.0
        return self.o_proj(attend(query, key, value, cache, self.layer, dropout_p))


class FeedForward(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        width, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_proj = nn.Linear(width, inner, bias)
        self.up_proj = nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)

    def forward(self, x: FloatTensor) -> FloatTensor:
        return self.down_proj(F.swiglu(self.gate_proj(x), self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: FloatTensor, rotation: Rotation, cache: Cache | None) -> FloatTensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(LanguageModel[LlamaConfig]):
    """`Llama(config, dtype=None, device=None)`: a Llama with fresh weights, in training mode."""

    config_class = LlamaConfig
    derived_keys = r".*rotary_emb\.inv_freq"

    def build(self, config: LlamaConfig) -> None:
        self.max_positions = config.max_position_embeddings
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width, config.pad_token_id)
        self.layers = nn.ModuleList(Block(config, n) for n in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(width, config.vocab_size, bias=False)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embed_tokens

    def run_layers(self, ids: IntTensor, positions: IntTensor, cache: Cache | None) -> FloatTensor:
        config, x = self.config, self.embed_tokens(ids)
        rotation = rotary.rotation(
            positions, config._head_dim, config.rope_theta, config.rope_scaling, x.dtype
        )
        for block in self.layers:
            x = block(x, rotation, cache)
        return self.norm(x)
