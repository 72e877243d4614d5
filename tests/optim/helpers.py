import numpy as np

import gputensor as gt
from gputensor.core.dispatch import upload
from tests.backends.cuda.planners.harness import fetch, random_array


def tensor(values, dtype=gt.f32):
    return upload(np.asarray(values).astype(dtype._numpy), gt.default_device())


def parameters(shapes, dtype=gt.f32):
    return [
        tensor(random_array(shape, dtype, seed), dtype).requires_grad_()
        for seed, shape in enumerate(shapes)
    ]


def gradients(params, step, store_dtype=None):
    """Random gradients that depend only on the step and each parameter's shape."""
    store = gt.GradStore(store_dtype)
    for p in params:
        dtype = store_dtype or p.dtype
        store.insert(p, tensor(random_array(p.shape, dtype, 1000 + step), dtype))
    return store


def bits(params, *owners):
    """Every byte of the parameters and of the owners' states."""
    tensors = dict(enumerate(params))
    for number, owner in enumerate(owners):
        tensors |= {(number, key): value for key, value in owner.state_dict().items()}
    return {key: fetch(value).tobytes() for key, value in tensors.items()}


def on_host(owner):
    """A copy of the owner's state on the CPU."""
    return {
        key: upload(fetch(value), gt.Device("cpu")) for key, value in owner.state_dict().items()
    }
