"""Tells the base that an adapter was trained on from another, such as the merged model.

A fingerprint has digests for a few adapted weights. They are of the largest magnitude in each block
of 64, which a 4-bit layer keeps exactly as its scale. There is one for each half dtype, rounded to
it. So a weight matches its file, whichever dtype it was trained in.
"""

import hashlib
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from gputensor.core.dtypes import Array, bf16, f16, f32
from gputensor.core.errors import FormatError
from gputensor.core.primitives import NF4_BLOCK
from gputensor.nn.layers import Linear
from gputensor.nn.nf4 import NF4Linear
from gputensor.tensors import FloatTensor
from gputensor.tensors.creation import tensor

Fingerprint: TypeAlias = Mapping[str, Mapping[str, str]]  # by weight, and then by dtype

# Stored fingerprints depend on these.
_MOST_BLOCKS = 2**14
_ROUNDINGS = {"bf16": bf16, "f16": f16}
_MOST_LAYERS = 4


def fingerprint_of(layers: Mapping[str, Linear | NF4Linear]) -> Fingerprint:
    """Of a few of these layers, from all over the model."""
    names = list(layers)[:: len(layers) // _MOST_LAYERS or 1][:_MOST_LAYERS]
    return {f"{name}.weight": _digests(_layer_peaks(layers[name])) for name in names}


def check_base(name: str, weight: FloatTensor, fingerprint: Fingerprint) -> None:
    if fingerprint[name].items().isdisjoint(_digests(_peaks(weight)).items()):
        raise FormatError(
            f"its {name} is not the one that the adapter was trained on. If the merged model was "
            "saved there, it has the update already, so load it alone"
        )


def _layer_peaks(layer: Linear | NF4Linear) -> Array:
    if isinstance(layer, NF4Linear):
        return layer.scales[:_MOST_BLOCKS].numpy().view(np.float32)
    return _peaks(layer.weight.detach())


def _peaks(weight: FloatTensor) -> Array:
    values = weight.flatten()[: _MOST_BLOCKS * NF4_BLOCK].cast_float(f32).numpy()
    return np.maximum.reduceat(np.abs(values), np.arange(0, len(values), NF4_BLOCK))


def _digests(peaks: Array) -> dict[str, str]:
    exact = tensor(peaks, dtype=f32, device="cpu")
    return {
        name: hashlib.sha256(exact.cast_float(dtype).to_bytes()).hexdigest()[:16]
        for name, dtype in _ROUNDINGS.items()
    }
