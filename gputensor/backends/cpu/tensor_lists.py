"""The norm of many tensors, without a temporary the size of each."""

import numpy as np

from gputensor.backends.cpu.arrays import computes
from gputensor.backends.cpu.blocking import SINGLE_PASS_SHARE
from gputensor.backends.cpu.threads import in_parallel
from gputensor.core.backend import Array
from gputensor.core.fused.tensor_lists import GlobalNorm

# BLAS adds a dot product in few running sums, and splits a long one among its threads. Short ones
# stay accurate, and give the same bits with any number of threads.
_RUN = 4096


@computes(GlobalNorm)
def global_norm(_: GlobalNorm, *arrays: Array) -> None:
    *tensors, out = arrays
    flats = [tensor.reshape(-1) for tensor in tensors]
    parts = [
        x[at : at + SINGLE_PASS_SHARE] for x in flats for at in range(0, x.size, SINGLE_PASS_SHARE)
    ]

    def squares(part: Array) -> Array:
        part = part.astype(out.dtype, copy=False)
        whole = part.size // _RUN * _RUN
        runs, rest = part[:whole].reshape(-1, _RUN), part[None, whole:]
        return np.concatenate([np.vecdot(runs, runs), np.vecdot(rest, rest)])

    is_large = any(x.size > SINGLE_PASS_SHARE for x in flats)
    sums = in_parallel(squares, parts) if is_large else [squares(part) for part in parts]
    out[...] = np.sqrt(np.concatenate(sums).sum())
