"""GPT-NeoX and Pythia: layer norms, partly rotated heads, and sublayers side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gputensor import nn
from gputensor.models import rotary
from gputensor.models.attention import Context, attend, split_heads
from gputensor.models.config import (
    Config,
    Count,
    Depth,
    Flag,
    Positive,
    Rate,
    require,
    require_supported,
)
from gputensor.models.language_model import LanguageModel
from gputensor.models.loading import register
from gputensor.models.recomputation import TransformerBlock
from gputensor.models.rotary import Rotation, rotate
from gputensor.nn import functional as F
from gputensor.tensors import FloatTensor, IntTensor

_TANH_FORMS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")


@dataclass(frozen=True, kw_only=True)
class GPTNeoXConfig(Config):
    """The options of `GPTNeoX`, with the names and defaults that they have in transformers."""

    model_type = "gpt_neox"
    architecture = "GPTNeoXForCausalLM"
    _if_absent = (("bos_token_id", 0), ("eos_token_id", 2))

    vocab_size: Count = 50432
    hidden_size: Count = 6144
    intermediate_size: Count = 24576
    num_hidden_layers: Depth = 44
    num_attention_heads: Count = 64
    max_position_embeddings: Count = 2048
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-5
    rotary_pct: Rate = 0.25
    rotary_emb_base: Positive = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    use_parallel_residual: Flag = True
    tie_word_embeddings: Flag = False
    attention_bias: Flag = True
    attention_dropout: Rate = 0.0
    hidden_dropout: Rate = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        width, heads = self.hidden_size, self.num_attention_heads
        require("hidden_size", width, width % heads == 0, f"a multiple of the {heads} heads")
        require_supported("hidden_act", self.hidden_act, ("gelu", *_TANH_FORMS))
        rotary.check_fraction("rotary_pct", self.rotary_pct, width // heads)
        scaling = rotary.checked_scaling(
            self.rope_scaling, self.max_position_embeddings, self._rotary_dim
        )
        object.__setattr__(self, "rope_scaling", scaling)

    @property
    def _rotary_dim(self) -> int:
        return int(self.hidden_size // self.num_attention_heads * self.rotary_pct)

    @classmethod
    def _respelled(cls, options: dict[str, Any]) -> dict[str, Any]:
        # In this family, transformers reads these two only from inside `rope_parameters`.
        names = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
        options = rotary.respelled({k: v for k, v in options.items() if k not in names})
        inner = {names[k]: v for k, v in options.items() if k in names}
        return {k: v for k, v in options.items() if k not in names} | inner


class Attention(nn.Module):
    def __init__(self, config: GPTNeoXConfig, layer: int) -> None:
        width = config.hidden_size
        self.layer, self.head_dim = layer, width // config.num_attention_heads
        self.dropout_p = config.attention_dropout
        self.query_key_value = nn.Linear(width, 3 * width, config.attention_bias)
        self.dense = nn.Linear(width, width, config.attention_bias)

    def forward(self, x: FloatTensor, rotation: Rotation, context: Context) -> FloatTensor:
        query, key, value = split_heads(self.query_key_value(x), 3 * self.head_dim).chunk(3, -1)
        query, key = rotate(query, rotation), rotate(key, rotation)
        dropout_p = self.dropout_p if self.training else 0.0
        return self.dense(attend(query, key, value, context, self.layer, dropout_p))


class FeedForward(nn.Module):
    def __init__(self, config: GPTNeoXConfig) -> None:
        self.approximate = config.hidden_act in _TANH_FORMS
        self.dense_h_to_4h = nn.Linear(config.hidden_size, config.intermediate_size)
        self.dense_4h_to_h = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: FloatTensor) -> FloatTensor:
        inner = F.gelu(self.dense_h_to_4h(x), "tanh" if self.approximate else "none")
        return self.dense_4h_to_h(inner)


class Block(TransformerBlock):
    def __init__(self, config: GPTNeoXConfig, layer: int) -> None:
        self.parallel = config.use_parallel_residual
        self.input_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.attention = Attention(config, layer)
        self.mlp = FeedForward(config)
        self.drop = nn.Dropout(config.hidden_dropout)

    def forward(self, x: FloatTensor, rotation: Rotation, context: Context) -> FloatTensor:
        attended = x + self.drop(self.attention(self.input_layernorm(x), rotation, context))
        normed = self.post_attention_layernorm(x if self.parallel else attended)
        return attended + self.drop(self.mlp(normed))


@register
class GPTNeoX(LanguageModel[GPTNeoXConfig]):
    """GPT-NeoX or Pythia, with fresh weights, in training mode."""

    config_class = GPTNeoXConfig
    key_prefix = "gpt_neox."
    head_key = "embed_out.weight"
    derived_keys = r".*\.attention\.(masked_)?bias|.*rotary_emb\.inv_freq"

    def build(self, config: GPTNeoXConfig) -> None:
        self.max_positions = rotary.reach(config.rope_scaling, config.max_position_embeddings)
        self._switch_position = rotary.switch_position(config.rope_scaling)
        self.embed_in = nn.Embedding(config.vocab_size, config.hidden_size)
        self.drop = nn.Dropout(config.hidden_dropout)
        self.layers = nn.ModuleList(Block(config, n) for n in range(config.num_hidden_layers))
        self.final_layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embed_in

    def run_layers(self, ids: IntTensor, positions: IntTensor, context: Context) -> FloatTensor:
        config, x = self.config, self.drop(self.embed_in(ids))
        dim, theta = config._rotary_dim, config.rotary_emb_base
        rotation = rotary.rotation(positions, dim, theta, config.rope_scaling, x.dtype, context)
        for block in self.layers:
            x = block(x, rotation, context)
        return self.final_layer_norm(x)
