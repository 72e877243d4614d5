"""The angles of rotary position embeddings, and the config options that set them."""

import math
from collections.abc import Mapping
from typing import Any

from gputensor.core.dtypes import AnyDType, f64
from gputensor.models.config import is_positive, require, require_supported
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import generate
from gputensor.ops.pointwise.expression import Expr, position
from gputensor.tensors import FloatTensor, IntTensor

_SCALING_OPTIONS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def checked_scaling(scaling: Any, max_positions: int) -> dict[str, Any] | None:
    """`rope_scaling` in one spelling; None if it scales nothing."""
    if scaling is None:
        return None
    require("rope_scaling", scaling, isinstance(scaling, Mapping), "a dict or None")
    options = dict(scaling)
    rope_type = options.pop("rope_type", options.pop("type", "default"))
    require_supported("rope_type", rope_type, tuple(_SCALING_OPTIONS))
    require_supported("partial_rotary_factor", options.pop("partial_rotary_factor", 1), (1, None))
    if rope_type == "llama3":
        options.setdefault("original_max_position_embeddings", max_positions)
    for name, value in options.items():
        require(name, value, name in _SCALING_OPTIONS[rope_type], f"absent in {rope_type} RoPE")
    for name in _SCALING_OPTIONS[rope_type]:
        value = options.get(name)
        require(name, value, is_positive(value), f"a positive number in {rope_type} RoPE")
    if rope_type == "llama3":
        low, high = options["low_freq_factor"], options["high_freq_factor"]
        require("high_freq_factor", high, high > low, "above low_freq_factor")
    return {"rope_type": rope_type, **options} if options else None


def _frequency(log_ratio: Expr, factor: Expr, context: Expr, low: Expr, high: Expr) -> Expr:
    """A pair that turns under `low` times in `context` positions is slowed by `factor`.

    One that turns over `high` times keeps its speed, and those between get a blend.
    """
    unscaled = functions.exp(position * log_ratio)
    turns = unscaled * context / math.tau
    kept = functions.minimum(functions.maximum((turns - low) / (high - low), 0), 1)
    return unscaled * (kept + (1 - kept) / factor)


def rotation(
    positions: IntTensor,
    head_dim: int,
    theta: float,
    scaling: Mapping[str, Any] | None,
    dtype: AnyDType,
) -> tuple[FloatTensor, FloatTensor]:
    """The cosines and sines for (rows, length) positions, shaped (rows, 1, length, head_dim / 2).

    They are f32 beside a half `dtype`. Nothing is stored, so casting a model cannot round them.
    """
    scaling = scaling or {}
    frequencies: FloatTensor = generate(
        _frequency,
        (head_dim // 2,),
        dtype._compute,
        positions.device,
        -2 * math.log(theta) / head_dim,
        scaling.get("factor", 1.0),
        scaling.get("original_max_position_embeddings", 0.0),  # linear scaling slows every pair
        scaling.get("low_freq_factor", 0.0),
        scaling.get("high_freq_factor", 1.0),
        working=f64,
        meta=positions.is_meta,
    )
    angles = positions.cast_float(frequencies.dtype)[:, None, :, None] * frequencies
    return angles.cos(), angles.sin()
