"""Gemma 3's text model: Gemma 2 with normed heads, and other angles in the sliding layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gputensor.core.dtypes import AnyDType
from gputensor.models import rotary
from gputensor.models.attention import Context
from gputensor.models.config import Count, Positive, require, require_supported
from gputensor.models.decoder import FULL, SLIDING, NormedAttention
from gputensor.models.families.gemma2 import Gemma, GemmaBlock, GemmaConfig, GemmaNorm
from gputensor.models.loading import register
from gputensor.tensors import IntTensor


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(GemmaConfig):
    """The options of `Gemma3`, with the names and defaults that they have in transformers.

    `rope_theta` and `rope_scaling` are those of the layers without a window.
    """

    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    _inside = ("gemma3",)

    vocab_size: Count = 262208
    max_position_embeddings: Count = 131072
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4
    sliding_window_pattern: Count = 6

    def _slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    @classmethod
    def _respelled(cls, options: dict[str, Any]) -> dict[str, Any]:
        by_type = options.pop("rope_parameters", None) or {}
        fits = isinstance(by_type, Mapping) and all(
            kind in (FULL, SLIDING) and isinstance(rope, Mapping | None)
            for kind, rope in by_type.items()
        )
        require("rope_parameters", by_type, fits, f"a dict of dicts for {FULL} and {SLIDING}")
        local = dict(by_type.get(SLIDING) or {})
        if "rope_theta" in local:
            options["rope_local_base_freq"] = local.pop("rope_theta")
        require_supported(f"rope_parameters.{SLIDING}", local, ({}, {"rope_type": "default"}))
        older = options.pop("rope_scaling", None) or {}
        require("rope_scaling", older, isinstance(older, Mapping), "a dict or None")
        return rotary.respelled(options | {"rope_scaling": {**(by_type.get(FULL) or {}), **older}})


class Gemma3Attention(NormedAttention):
    norm_class = GemmaNorm


class Gemma3Block(GemmaBlock):
    attention_class = Gemma3Attention


@register
class Gemma3(Gemma[Gemma3Config]):
    """Gemma 3's text model, with fresh weights, in training mode."""

    config_class = Gemma3Config
    derived_keys = r".*rotary_emb\.inv_freq|(vision_tower|multi_modal_projector)\..*"
    _outer_prefix = r"(model\.)?language_model\."
    _block_class = Gemma3Block

    def _rotations(
        self, positions: IntTensor, context: Context, dtype: AnyDType
    ) -> list[rotary.Rotation | None]:
        config, wide = self.config, super()._rotations(positions, context, dtype)
        local = rotary.rotation(
            positions, config._head_dim, config.rope_local_base_freq, None, dtype, context
        )
        return [local if config._is_sliding(n) else each for n, each in enumerate(wide)]
