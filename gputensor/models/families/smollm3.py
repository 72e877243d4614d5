"""SmolLM3: every fourth layer has no rotary positions."""

from collections.abc import Sequence
from dataclasses import dataclass

from gputensor.core.dtypes import AnyDType
from gputensor.models.attention import Context
from gputensor.models.config import Count, Depth, Flag, OptionalCount, Positive
from gputensor.models.decoder import Decoder, LayerTypesConfig
from gputensor.models.loading import register
from gputensor.models.rotary import Rotation
from gputensor.tensors import IntTensor


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(LayerTypesConfig):
    """The options of `SmolLM3`, with the names and defaults that they have in transformers.

    Despite its name, `no_rope_layers` has a 1 for each layer that does use RoPE.
    """

    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    _if_absent = (("bos_token_id", 128000), ("eos_token_id", 128001), ("pad_token_id", 128004))

    vocab_size: Count = 128256
    hidden_size: Count = 2048
    num_hidden_layers: Depth = 36
    num_attention_heads: Count = 16
    num_key_value_heads: OptionalCount = 4
    max_position_embeddings: Count = 32768
    rope_theta: Positive = 2e6
    tie_word_embeddings: Flag = True
    attention_bias: Flag = False
    mlp_bias: Flag = False
    use_sliding_window: Flag = False
    sliding_window: OptionalCount = None
    no_rope_layers: Sequence[int] | None = None
    no_rope_layer_interval: Count = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers is not None:
            self._require_one_per_layer("no_rope_layers", (0, 1))

    def _rotates(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        return bool(self.no_rope_layers[layer])

    def _slides(self, layer: int) -> bool:
        return not self._rotates(layer)


@register
class SmolLM3(Decoder[SmolLM3Config]):
    """SmolLM3, with fresh weights, in training mode."""

    config_class = SmolLM3Config

    def _rotations(
        self, positions: IntTensor, context: Context, dtype: AnyDType
    ) -> list[Rotation | None]:
        rotations = enumerate(super()._rotations(positions, context, dtype))
        return [rotation if self.config._rotates(n) else None for n, rotation in rotations]
