"""The same Philox stream as the GPU's."""

import numpy as np

from gputensor.backends.cpu.arrays import computes
from gputensor.backends.cpu.blocking import SHARE
from gputensor.backends.cpu.threads import in_parallel
from gputensor.core.backend import Array
from gputensor.core.primitives import Random


@computes(Random)
def random(primitive: Random, state: Array, out: Array) -> None:
    seed, call = state.view(np.uint64).tolist()
    flat = out.reshape(-1)

    def draw(start: int) -> None:
        part = flat[start : start + SHARE]
        stream = np.random.Philox(counter=(call << 64) + start * out.itemsize // 32, key=seed)
        even_count = part.size + part.size % 2
        words = stream.random_raw(even_count * out.itemsize // 8).view(f"u{out.itemsize}")
        if primitive.distribution == "bits":
            values = words.view(np.int64)
        else:
            kept_bits = np.finfo(out.dtype).nmant + 1
            values = (words >> (8 * out.itemsize - kept_bits)).astype(out.dtype) * 2.0**-kept_bits
        if primitive.distribution == "normal":
            radius, angle = np.sqrt(-2 * np.log(1 - values[0::2])), 2 * np.pi * values[1::2]
            values[0::2], values[1::2] = radius * np.cos(angle), radius * np.sin(angle)
        part[:] = values[: part.size]

    in_parallel(draw, range(0, flat.size, SHARE))
