"""Weights in 4 bits, a cache's worth of blocks at a time."""

from collections.abc import Iterator

import numpy as np

from gputensor.backends.cpu.arrays import BLOCK, computes
from gputensor.core.dtypes import Array
from gputensor.core.primitives import NF4_BLOCK, DequantizeNF4, QuantizeNF4

_BYTES = np.arange(256)
_NIBBLES = np.stack([_BYTES & 15, _BYTES >> 4], 1)


def _pieces(weight: Array) -> Iterator[tuple[Array, slice]]:
    """Views of runs of the elements, each with the blocks that hold it."""
    flat = weight.reshape(-1)
    for start in range(0, flat.size, BLOCK):
        yield flat[start : start + BLOCK], slice(start // NF4_BLOCK, (start + BLOCK) // NF4_BLOCK)


@computes(QuantizeNF4)
def quantize(_: QuantizeNF4, weight: Array, levels: Array, codes: Array, scales: Array) -> None:
    levels = levels.view(np.float32)
    middles = (levels[:-1] + levels[1:]) / 2
    for piece, blocks in _pieces(weight):
        x = np.zeros((len(scales[blocks]), NF4_BLOCK), np.float32)
        x.reshape(-1)[: piece.size] = piece
        scale = np.abs(x).max(1)
        x *= 1 / np.maximum(scale, np.finfo(np.float32).smallest_normal)[:, None]
        code = np.zeros(x.shape, np.uint8)
        for middle in middles:  # several times as fast as searchsorted
            code += (x > middle).view(np.uint8)
        codes[blocks] = (code[:, ::2] | code[:, 1::2] << 4).view(np.int32)
        scales[blocks] = scale.view(np.int32)


@computes(DequantizeNF4)
def dequantize(_: DequantizeNF4, codes: Array, scales: Array, levels: Array, out: Array) -> None:
    pairs = levels[_NIBBLES].view(np.int64)[:, 0]  # one look-up gives both levels of a byte
    for piece, blocks in _pieces(out):
        x = pairs.take(codes[blocks].view(np.uint8)).view(np.float32)
        x *= scales[blocks].view(np.float32)[:, None]
        piece[...] = x.reshape(-1)[: piece.size]
