"""The norm of many tensors, without a temporary the size of each."""

import numpy as np

from gputensor.backends.cpu.arrays import computes
from gputensor.core.backend import Array
from gputensor.core.fused.tensor_lists import GlobalNorm

# BLAS adds a dot product in few running sums, and splits a long one among its threads. Short ones
# stay accurate, and give the same bits with any number of threads.
_RUN = 4096


@computes(GlobalNorm)
def global_norm(_: GlobalNorm, *arrays: Array) -> None:
    *tensors, out = arrays
    sums = []
    for tensor in tensors:
        flat = tensor.reshape(-1).astype(out.dtype, copy=False)
        whole = flat.size // _RUN * _RUN
        for runs in (flat[:whole].reshape(-1, _RUN), flat[None, whole:]):
            sums.append(np.vecdot(runs, runs))
    out[...] = np.sqrt(np.concatenate(sums).sum())
