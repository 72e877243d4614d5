"""GPT-2: layer norms, learned positions and a GELU feed-forward layer."""

import math
from dataclasses import dataclass
from typing import Any

from gputensor import nn
from gputensor.models.attention import Context, attend, split_heads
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
from gputensor.models.recomputation import TransformerBlock
from gputensor.tensors import FloatTensor, IntTensor

_OTHER_SPELLINGS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


@dataclass(frozen=True, kw_only=True)
class GPT2Config(Config):
    """The options of `GPT2`, named as in config.json. The default sizes are GPT-2 124M's.

    `n_inner`, the feed-forward layer's width, defaults to four times `n_embd`.
    """

    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    _fixed = (("activation_function", ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")),)
    _if_absent = (("bos_token_id", 50256), ("eos_token_id", 50256))

    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Depth = 12
    n_head: Count = 12
    n_inner: OptionalCount = None
    resid_pdrop: Rate = 0.1
    embd_pdrop: Rate = 0.1
    attn_pdrop: Rate = 0.1
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: Flag = True
    scale_attn_by_inverse_layer_idx: Flag = False
    tie_word_embeddings: Flag = True

    def __post_init__(self) -> None:
        super().__post_init__()
        width, heads = self.n_embd, self.n_head
        require("n_embd", width, width % heads == 0, f"a multiple of the {heads} heads")

    @classmethod
    def _respelled(cls, options: dict[str, Any]) -> dict[str, Any]:
        for other in _OTHER_SPELLINGS.keys() & options.keys():
            options[_OTHER_SPELLINGS[other]] = options.pop(other)
        return options


class Attention(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        self.layer, self.head_dim = layer, config.n_embd // config.n_head
        self.dropout_p = config.attn_pdrop
        self.scale = 1 / math.sqrt(self.head_dim) if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            self.scale /= layer + 1
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: FloatTensor, context: Context) -> FloatTensor:
        query, key, value = split_heads(self.c_attn(x), self.head_dim).chunk(3, 1)
        dropout_p = self.dropout_p if self.training else 0.0
        return self.c_proj(attend(query, key, value, context, self.layer, dropout_p, self.scale))


class FeedForward(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc = nn.Linear(config.n_embd, inner)
        self.c_proj = nn.Linear(inner, config.n_embd)

    def forward(self, x: FloatTensor) -> FloatTensor:
        return self.c_proj(self.c_fc(x).gelu())


class Block(TransformerBlock):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = FeedForward(config)
        self.drop = nn.Dropout(config.resid_pdrop)

    def forward(self, x: FloatTensor, context: Context) -> FloatTensor:
        x = x + self.drop(self.attn(self.ln_1(x), context))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(LanguageModel[GPT2Config]):
    """`GPT2(config, dtype=None, device=None)`: a GPT-2 with fresh weights, in training mode."""

    config_class = GPT2Config
    key_prefix = "transformer."
    derived_keys = r"h\.\d+\.attn\.(masked_)?bias"
    transposed_keys = r".*\.c_(attn|fc|proj)\.weight"

    def build(self, config: GPT2Config) -> None:
        self.max_positions = config.n_positions
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.ModuleList(Block(config, n) for n in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.wte

    def initial_std(self, name: str) -> float:
        # Two projections a block add to the residual stream, whose variance must not grow.
        additions = 2 * self.config.n_layer if name.endswith("c_proj") else 1
        return self.config.initializer_range / math.sqrt(additions)

    def run_layers(self, ids: IntTensor, positions: IntTensor, context: Context) -> FloatTensor:
        x = self.drop(self.wte(ids) + self.wpe(positions))
        for block in self.h:
            x = block(x, context)
        return self.ln_f(x)
