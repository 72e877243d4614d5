"""Gemma 2: norms on both sides of each sublayer, soft caps, and a window in every other layer."""

from dataclasses import dataclass
from typing import Any, TypeVar

from gputensor import nn
from gputensor.models.attention import Context
from gputensor.models.config import Count, Depth, Flag, OptionalCount, OptionalPositive, Positive
from gputensor.models.decoder import Block, Decoder, FeedForward, LayerTypesConfig
from gputensor.models.loading import register
from gputensor.models.rotary import Rotation
from gputensor.nn import functional as F
from gputensor.ops.pointwise.elementwise import filled, upcast
from gputensor.tensors import FloatTensor, IntTensor


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(LayerTypesConfig):
    _if_absent = (("bos_token_id", 2), ("eos_token_id", 1), ("pad_token_id", 0))
    _fixed = (
        ("hidden_activation", ("gelu_pytorch_tanh", "gelu_new")),
        ("partial_rotary_factor", (1, None)),
        ("use_bidirectional_attention", (False, None)),
        ("attn_logit_softcapping", (None,)),
    )

    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Depth = 26
    num_attention_heads: Count = 8
    num_key_value_heads: OptionalCount = 4
    head_dim: OptionalCount = 256
    tie_word_embeddings: Flag = True
    attention_bias: Flag = False
    query_pre_attn_scalar: Positive = 256
    final_logit_softcapping: OptionalPositive = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole_heads()

    def _attention_options(self, layer: int) -> dict[str, Any]:
        return super()._attention_options(layer) | {"scale": self.query_pre_attn_scalar**-0.5}


@dataclass(frozen=True, kw_only=True)
class Gemma2Config(GemmaConfig):
    """The options of `Gemma2`, with the names and defaults that they have in transformers."""

    model_type = "gemma2"
    architecture = "Gemma2ForCausalLM"

    vocab_size: Count = 256000
    max_position_embeddings: Count = 8192
    final_logit_softcapping: OptionalPositive = 30.0
    attn_logit_softcapping: OptionalPositive = 50.0

    def _slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def _attention_options(self, layer: int) -> dict[str, Any]:
        return super()._attention_options(layer) | {"softcap": self.attn_logit_softcapping}


class GemmaNorm(nn.RMSNorm):
    """It scales by 1 + weight."""

    weight: FloatTensor

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.rms_norm(input, self.normalized_shape, upcast(self.weight) + 1, self.eps)


class GemmaFeedForward(FeedForward):
    def forward(self, x: FloatTensor) -> FloatTensor:
        return self.down_proj(self.gate_proj(x).gelu() * self.up_proj(x))


class GemmaBlock(Block):
    mlp_class = GemmaFeedForward
    norm_class = GemmaNorm

    def __init__(self, config: GemmaConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.pre_feedforward_layernorm = GemmaNorm(config.hidden_size, config.rms_norm_eps)
        self.post_feedforward_layernorm = GemmaNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: FloatTensor, rotation: Rotation | None, context: Context) -> FloatTensor:
        attended = self.self_attn(self.input_layernorm(x), rotation, context)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


G = TypeVar("G", bound=GemmaConfig)


class Gemma(Decoder[G]):
    _block_class = GemmaBlock
    _norm_class = GemmaNorm

    def build(self, config: G) -> None:
        super().build(config)
        self.logit_softcap = config.final_logit_softcapping

    def _embedded(self, ids: IntTensor) -> FloatTensor:
        x = self.embed_tokens(ids)
        # As a tensor, the scale is rounded to the model's dtype, as it is in transformers.
        return x * filled(x, self.config.hidden_size**0.5, ())


@register
class Gemma2(Gemma[Gemma2Config]):
    """Gemma 2, with fresh weights, in training mode."""

    config_class = Gemma2Config
