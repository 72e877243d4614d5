"""The angles of rotary position embeddings, and the config options that set them."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from gputensor.core.dtypes import AnyDType, f64, i32
from gputensor.models.attention import Context
from gputensor.models.config import is_number, is_positive, require, require_supported
from gputensor.nn import functional as F
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import generate
from gputensor.ops.pointwise.expression import Expr, position
from gputensor.tensors import BoolTensor, FloatTensor, IntTensor
from gputensor.tensors.creation import tensor
from gputensor.tensors.joining import cat

Rotation: TypeAlias = tuple[FloatTensor, FloatTensor]
Scaling: TypeAlias = Mapping[str, Any] | None

ORIGINAL = "original_max_position_embeddings"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL),
    "yarn": (ORIGINAL,),
    "longrope": ("short_factor", "long_factor", ORIGINAL),
}
_YARN_EXTRAS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")  # 0 means the default
_OPTIONAL = {
    "yarn": ("factor", "attention_factor", "truncate", *_YARN_EXTRAS),
    "longrope": ("factor", "attention_factor"),
}


def respelled(options: dict[str, Any]) -> dict[str, Any]:
    """Newer files have `rope_parameters`, which is `rope_scaling` with more options inside it."""
    newer = options.pop("rope_parameters", None)
    rope = options["rope_scaling"] = options.get("rope_scaling") or newer
    if isinstance(rope, Mapping):
        rope = options["rope_scaling"] = dict(rope)
        for name in "rope_theta", "partial_rotary_factor":
            if name in rope:
                options[name] = rope.pop(name)
        rope_type = str(rope.get("rope_type", rope.get("type")))
        if ORIGINAL in options and ORIGINAL in _REQUIRED.get(rope_type, ()):
            rope[ORIGINAL] = options[ORIGINAL]
    return options


def check_fraction(name: str, fraction: float, head_dim: int) -> None:
    turned = int(head_dim * fraction)
    needed = f"a share of the head's {head_dim} elements that is a positive even number of them"
    require(name, fraction, 0 < turned <= head_dim and turned % 2 == 0, needed)


def checked_scaling(scaling: Any, max_positions: int, rotary_dim: int) -> dict[str, Any] | None:
    """`rope_scaling` in one spelling; None if it scales nothing."""
    if scaling is None:
        return None
    require("rope_scaling", scaling, isinstance(scaling, Mapping), "a dict or None")
    options = {name: value for name, value in scaling.items() if value is not None}
    kind = options.pop("rope_type", options.pop("type", "default"))
    require_supported("rope_type", kind, tuple(_REQUIRED))
    require_supported("partial_rotary_factor", options.pop("partial_rotary_factor", 1), (1,))
    if ORIGINAL in _REQUIRED[kind]:
        options.setdefault(ORIGINAL, max_positions)
    known = (*_REQUIRED[kind], *_OPTIONAL.get(kind, ()))
    for name in (*options, *_REQUIRED[kind]):
        value = options.get(name)
        require(name, value, name in known, f"absent in {kind} RoPE")
        if name == "truncate":
            require(name, value, type(value) is bool, "true or false")
        elif name in ("short_factor", "long_factor"):
            listed = list(value) if isinstance(value, list | tuple) else []
            fits = len(listed) == rotary_dim // 2 and all(map(is_positive, listed))
            require(name, value, fits, f"a list of {rotary_dim // 2} positive numbers")
            options[name] = listed
        elif not (name in _YARN_EXTRAS and is_number(value) and value == 0):
            require(name, value, is_positive(value), f"a positive number in {kind} RoPE")
    if kind == "llama3":
        low, high = options["low_freq_factor"], options["high_freq_factor"]
        require("high_freq_factor", high, high > low, "above low_freq_factor")
    if kind in _OPTIONAL:
        require(ORIGINAL, options[ORIGINAL], options[ORIGINAL] > 1, "above 1")
        options.setdefault("factor", max_positions / options[ORIGINAL])
    return {"rope_type": kind, **options} if options else None


def reach(scaling: Scaling, max_positions: int) -> int:
    """The positions that a model takes. YaRN is often added to a config without raising them."""
    if scaling and scaling["rope_type"] == "yarn":
        return max(max_positions, int(scaling["factor"] * scaling[ORIGINAL]))
    return max_positions


def switch_position(scaling: Scaling) -> int | None:
    """In long RoPE, a document that reaches this position gets other angles for all its tokens."""
    return int(scaling[ORIGINAL]) if scaling and scaling["rope_type"] == "longrope" else None


def _frequency(log_ratio: Expr, factor: Expr, context: Expr, low: Expr, high: Expr) -> Expr:
    """A pair that turns under `low` times in `context` positions is slowed by `factor`.

    One that turns over `high` times keeps its speed, and those between get a blend.
    """
    unscaled = functions.exp(position * log_ratio)
    turns = unscaled * context / math.tau
    kept = functions.minimum(functions.maximum((turns - low) / (high - low), 0), 1)
    return unscaled * (kept + (1 - kept) / factor)


def _yarn_frequency(log_ratio: Expr, factor: Expr, first: Expr, last: Expr) -> Expr:
    """Pairs up to `first` keep their speed, and those from `last` on are slowed by `factor`."""
    slowed = functions.minimum(functions.maximum((position - first) / (last - first), 0), 1)
    return functions.exp(position * log_ratio) * (1 - slowed + slowed / factor)


def _yarn_ramp(scaling: Mapping[str, Any], dim: int, theta: float) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times in the original context."""
    first, last = (
        dim * math.log(scaling[ORIGINAL] / (turns * math.tau)) / (2 * math.log(theta))
        for turns in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return float(first), last + (0.001 if first == last else 0.0)


def _magnitude(scaling: Mapping[str, Any]) -> float:
    """What multiplies queries and keys, to keep attention as sharp over a longer context."""
    if "attention_factor" in scaling:
        return float(scaling["attention_factor"])
    growth = math.log(max(scaling["factor"], 1))
    if scaling["rope_type"] == "longrope":
        return math.sqrt(1 + growth / math.log(scaling[ORIGINAL]))
    above, below = scaling.get("mscale"), scaling.get("mscale_all_dim")
    if above and below:
        return float((1 + 0.1 * above * growth) / (1 + 0.1 * below * growth))
    return 1 + 0.1 * growth


def _in_long_document(positions: IntTensor, limit: float, context: Context) -> BoolTensor:
    """Decided for each document, so that its neighbours in a batch do not change its result."""
    beyond, starts = positions >= int(limit), context.document_starts
    if starts is None:
        return beyond.any(-1).unsqueeze(1)
    counts = (beyond if context.mask is None else beyond & context.mask).cast(i32)
    totals: IntTensor = counts.zeros_like().scatter_add(starts, counts, -1)
    return totals.gather(starts, -1) > 0


def rotation(
    positions: IntTensor,
    dim: int,
    theta: float,
    scaling: Scaling,
    dtype: AnyDType,
    context: Context,
) -> Rotation:
    """The cosines and sines for (rows, length) positions, shaped (rows, 1, length, dim / 2).

    They are f32 beside a half `dtype`. Nothing is stored, so casting a model cannot round them.
    """
    scaling = scaling or {}
    kind, device, compute = scaling.get("rope_type"), positions.device, dtype._compute
    formula: Any = _frequency
    settings: tuple[float, ...] = (
        1.0 if kind == "longrope" else scaling.get("factor", 1.0),
        scaling.get(ORIGINAL, 0.0),  # linear scaling slows every pair
        scaling.get("low_freq_factor", 0.0),
        scaling.get("high_freq_factor", 1.0),
    )
    if kind == "yarn":
        formula = _yarn_frequency
        settings = scaling["factor"], *_yarn_ramp(scaling, dim, theta)
    log_ratio = -2 * math.log(theta) / dim
    frequencies: FloatTensor = generate(
        formula,
        (dim // 2,),
        compute,
        device,
        log_ratio,
        *settings,
        working=f64,
        meta=positions.is_meta,
    )
    if kind == "longrope":
        both = np.array([scaling["long_factor"], scaling["short_factor"]], compute._numpy)
        long, short = frequencies / tensor(both, dtype=frequencies.dtype, device=device)
        is_long = _in_long_document(positions, scaling[ORIGINAL], context)
        frequencies = is_long[:, None, :, None].pick(long, short)
    angles = positions.cast_float(frequencies.dtype)[:, None, :, None] * frequencies
    if kind in ("yarn", "longrope"):
        magnitude = _magnitude(scaling)
        return angles.cos() * magnitude, angles.sin() * magnitude
    return angles.cos(), angles.sin()


def rotate(heads: FloatTensor, rotation: Rotation | None) -> FloatTensor:
    """Turn as many of each head's first elements as there are angles for."""
    if rotation is None:
        return heads
    turned = 2 * rotation[0].shape[-1]
    if turned == heads.shape[-1]:
        return F.rope(heads, *rotation)
    return cat([F.rope(heads[..., :turned], *rotation), heads[..., turned:]], -1)
