"""The decoder that most families are: RMS norms, rotary positions, grouped key-value heads and a
gated feed-forward layer. A family overrides the parts in which it differs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from gputensor import nn
from gputensor.core.dtypes import AnyDType
from gputensor.models import rotary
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
    require_supported,
)
from gputensor.models.language_model import LanguageModel
from gputensor.models.recomputation import TransformerBlock
from gputensor.models.rotary import Rotation, rotate
from gputensor.nn import functional as F
from gputensor.tensors import FloatTensor, IntTensor

Heads = tuple[FloatTensor, FloatTensor, FloatTensor]

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(Config):
    """The options that every `Decoder` has."""

    _fixed: ClassVar[tuple[tuple[str, tuple[Any, ...]], ...]] = (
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

    # Not fields: a family that has one of these options declares it as a field.
    attention_bias = False
    mlp_bias = False
    attention_dropout = 0.0
    partial_rotary_factor = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        heads, pad = self.num_attention_heads, self.pad_token_id
        shared, size = self._key_value_heads, self._head_dim
        if self.head_dim is None:
            self._require_whole_heads()
        require("num_key_value_heads", shared, heads % shared == 0, f"a divisor of {heads}")
        if self.partial_rotary_factor == 1:
            require("head_dim", size, size % 2 == 0, "even")
        rotary.check_fraction("partial_rotary_factor", self.partial_rotary_factor, size)
        in_range = pad is None or -self.vocab_size <= pad < self.vocab_size
        require("pad_token_id", pad, in_range, f"within the vocabulary of {self.vocab_size}")
        scaling = rotary.checked_scaling(
            self.rope_scaling, self.max_position_embeddings, self._rotary_dim
        )
        object.__setattr__(self, "rope_scaling", scaling)
        # Files leave a None out, and would then mean the family's default size.
        for name, value in ("num_key_value_heads", shared), ("head_dim", size):
            if getattr(type(self), name) is not None:
                object.__setattr__(self, name, value)

    def _require_whole_heads(self) -> None:
        heads, width = self.num_attention_heads, self.hidden_size
        require("hidden_size", width, width % heads == 0, f"a multiple of the {heads} heads")

    @property
    def _key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def _rotary_dim(self) -> int:
        return int(self._head_dim * self.partial_rotary_factor)

    def _attention_options(self, layer: int) -> dict[str, Any]:
        """The `window`, `scale` and `softcap` that this layer gives to `attend`, if any."""
        return {}

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that transformers reads."""
        # Other readers take an absent option for its default, but not a null one.
        derived = ("head_dim", "num_key_value_heads", "layer_types")
        return {k: v for k, v in super().to_dict().items() if not (k in derived and v is None)}

    @classmethod
    def _respelled(cls, options: dict[str, Any]) -> dict[str, Any]:
        return rotary.respelled(options)


@dataclass(frozen=True, kw_only=True)
class WindowConfig(DecoderConfig):
    """A query sees `sliding_window` keys, its own among them; all of them if that is None."""

    sliding_window: OptionalCount = 4096
    attention_dropout: Rate = 0.0

    use_sliding_window = True  # a field in some families

    def _is_sliding(self, layer: int) -> bool:
        return True

    def _attention_options(self, layer: int) -> dict[str, Any]:
        has_window = self.use_sliding_window and self._is_sliding(layer)
        return {"window": self.sliding_window} if has_window else {}


@dataclass(frozen=True, kw_only=True)
class LayerTypesConfig(WindowConfig):
    """Only some layers have the window: those that `layer_types` names, or else `_slides`."""

    layer_types: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (types := self.layer_types) is not None:
            self._require_one_per_layer("layer_types", (FULL, SLIDING))
            has_window = self.use_sliding_window and self.sliding_window is not None
            needed = f"all {FULL!r} without a sliding window in use"
            require("layer_types", types, has_window or SLIDING not in types, needed)

    def _require_one_per_layer(self, name: str, choices: tuple[Any, ...]) -> None:
        values, layers = getattr(self, name), self.num_hidden_layers
        is_whole = isinstance(values, list | tuple) and len(values) == layers
        require(name, values, is_whole, f"a list with an entry for each of the {layers} layers")
        for value in values:
            require_supported(name, value, choices)
        object.__setattr__(self, name, list(values))

    def _slides(self, layer: int) -> bool:
        raise NotImplementedError

    def _is_sliding(self, layer: int) -> bool:
        return self.layer_types[layer] == SLIDING if self.layer_types else self._slides(layer)


class Attention(nn.Module):
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None

    def __init__(self, config: Any, layer: int) -> None:
        self.layer, self.head_dim = layer, config._head_dim
        self.dropout_p = config.attention_dropout
        for name, value in config._attention_options(layer).items():
            setattr(self, name, value)
        heads = config.num_attention_heads, config._key_value_heads
        self.build(config, *(count * self.head_dim for count in heads))

    def build(self, config: Any, query_width: int, key_width: int) -> None:
        width, bias = config.hidden_size, config.attention_bias
        self.q_proj = nn.Linear(width, query_width, bias)
        self.k_proj = nn.Linear(width, key_width, bias)
        self.v_proj = nn.Linear(width, key_width, bias)
        self.o_proj = nn.Linear(query_width, width, bias)

    def heads(self, x: FloatTensor, rotation: Rotation | None) -> Heads:
        query = rotate(split_heads(self.q_proj(x), self.head_dim), rotation)
        key = rotate(split_heads(self.k_proj(x), self.head_dim), rotation)
        return query, key, split_heads(self.v_proj(x), self.head_dim)

    def forward(self, x: FloatTensor, rotation: Rotation | None, context: Context) -> FloatTensor:
        dropout_p = self.dropout_p if self.training else 0.0
        attended = attend(
            *self.heads(x, rotation),
            context,
            self.layer,
            dropout_p,
            self.scale,
            window=self.window,
            softcap=self.softcap,
        )
        return self.o_proj(attended)


class NormedAttention(Attention):
    """Each head's query and key are normalized before they are rotated."""

    norm_class: ClassVar[type[nn.RMSNorm]] = nn.RMSNorm

    def build(self, config: Any, query_width: int, key_width: int) -> None:
        super().build(config, query_width, key_width)
        self.q_norm = self.norm_class(self.head_dim, config.rms_norm_eps)
        self.k_norm = self.norm_class(self.head_dim, config.rms_norm_eps)

    def heads(self, x: FloatTensor, rotation: Rotation | None) -> Heads:
        shape = (*x.shape[:2], -1, self.head_dim)  # the norm reads rows in the order of memory
        query = rotate(self.q_norm(self.q_proj(x).reshape(shape)).transpose(1, 2), rotation)
        key = rotate(self.k_norm(self.k_proj(x).reshape(shape)).transpose(1, 2), rotation)
        return query, key, split_heads(self.v_proj(x), self.head_dim)


class FeedForward(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        width, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_proj = nn.Linear(width, inner, bias)
        self.up_proj = nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)

    def forward(self, x: FloatTensor) -> FloatTensor:
        return self.down_proj(F.swiglu(self.gate_proj(x), self.up_proj(x)))


class Block(TransformerBlock):
    attention_class: ClassVar[type[Attention]] = Attention
    mlp_class: ClassVar[type[Any]] = FeedForward
    norm_class: ClassVar[type[nn.RMSNorm]] = nn.RMSNorm

    def __init__(self, config: DecoderConfig, layer: int) -> None:
        self.input_layernorm = self.norm_class(config.hidden_size, config.rms_norm_eps)
        self.self_attn = self.attention_class(config, layer)
        self.post_attention_layernorm = self.norm_class(config.hidden_size, config.rms_norm_eps)
        self.mlp = self.make_mlp(config, layer)

    def make_mlp(self, config: Any, layer: int) -> Any:
        return self.mlp_class(config)

    def forward(self, x: FloatTensor, rotation: Rotation | None, context: Context) -> Any:
        x = x + self.self_attn(self.input_layernorm(x), rotation, context)
        return x + self.mlp(self.post_attention_layernorm(x))


D = TypeVar("D", bound=DecoderConfig)


class Decoder(LanguageModel[D]):
    derived_keys = r".*rotary_emb\.inv_freq"

    _block_class: ClassVar[type[Any]] = Block
    _norm_class: ClassVar[type[nn.RMSNorm]] = nn.RMSNorm

    def build(self, config: D) -> None:
        self.max_positions = rotary.reach(config.rope_scaling, config.max_position_embeddings)
        self._switch_position = rotary.switch_position(config.rope_scaling)
        width, block = config.hidden_size, self._block_class
        self.embed_tokens = nn.Embedding(config.vocab_size, width, config.pad_token_id)
        self.layers = nn.ModuleList(block(config, n) for n in range(config.num_hidden_layers))
        self.norm = self._norm_class(width, config.rms_norm_eps)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(width, config.vocab_size, bias=False)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embed_tokens

    def _embedded(self, ids: IntTensor) -> FloatTensor:
        return self.embed_tokens(ids)

    def _rotations(
        self, positions: IntTensor, context: Context, dtype: AnyDType
    ) -> Sequence[Rotation | None]:
        """Each layer's."""
        config = self.config
        rotation = rotary.rotation(
            positions, config._rotary_dim, config.rope_theta, config.rope_scaling, dtype, context
        )
        return [rotation] * len(self.layers)

    def run_layers(self, ids: IntTensor, positions: IntTensor, context: Context) -> FloatTensor:
        x = self._embedded(ids)
        for block, rotation in zip(self.layers, self._rotations(positions, context, x.dtype)):
            x = block(x, rotation, context)
        return self.norm(x)
