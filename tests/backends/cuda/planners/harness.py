"""Runs and plans primitives directly, below the ops, on chosen layouts and GPUs."""

from functools import cache

import numpy as np

import gputensor.backends  # noqa: F401 (registers the devices)
from gputensor.backends.cuda import planners  # noqa: F401 (planners register themselves)
from gputensor.backends.cuda.audit import audit
from gputensor.backends.cuda.compiling.compiler import variant_of
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.plan import make_plan, operand_like
from gputensor.core.device import DEVICE_TYPES, Device, DeviceType
from gputensor.core.dispatch import dispatch, download, upload
from gputensor.core.dtypes import Kind, bf16, f16, f32, f64
from gputensor.core.layout import Layout, row_major, span
from gputensor.core.tensor import alias, empty

LAYOUTS = ("contiguous", "transposed", "offset", "stepped", "broadcast")

# One rounding of the result for the halves; for the others, some error in the arithmetic too.
TOLERANCES = {f16: 1e-3, bf16: 8e-3, f32: 1e-5, f64: 1e-13}


@cache
def emulated_gpu(name="h100", multiprocessors=2):
    """An emulated device that plans as this GPU would, if it had so few multiprocessors."""

    def start(device):
        backend = DEVICE_TYPES["emulated"].start(device)
        backend.runtime.gpu = KNOWN_GPUS[name]._replace(multiprocessors=multiprocessors)
        return backend

    type_name = f"emulated-{name}-{multiprocessors}"
    DEVICE_TYPES[type_name] = DeviceType(start)
    return Device(type_name)


def shrunk(device, name="h100", multiprocessors=2):
    """`emulated_gpu` in place of the emulated device. A real GPU stays as it is."""
    return emulated_gpu(name, multiprocessors) if device == "emulated" else device


def random_array(shape, dtype, seed=0):
    """Normal Floats, or Ints and Bools from their whole range."""
    rng = np.random.default_rng(seed)
    if dtype.kind is Kind.FLOAT:
        return rng.standard_normal(shape).astype(dtype._numpy)
    if dtype.kind is Kind.BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    return rng.integers(dtype._int_range.start, dtype._int_range.stop, shape, dtype._numpy)


def layout_of(shape, name):
    """One of LAYOUTS. `transposed` reverses every dim, and `broadcast` repeats along the first."""
    strides = row_major(shape).strides
    padded = row_major(tuple(size + 1 for size in shape)).strides
    return {
        "contiguous": Layout(shape, strides, 0),
        "transposed": Layout(shape, row_major(shape[::-1]).strides[::-1], 0),
        "offset": Layout(shape, strides, 1),
        "stepped": Layout(shape, tuple(2 * stride for stride in padded), 0),
        "broadcast": Layout(shape, (0, *strides[1:])[: len(shape)], 0),
    }[name]


def _view(flat, layout):
    strides = [stride * flat.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, flat.dtype, flat, layout.offset * flat.itemsize, strides)


def place(array, device, layout="contiguous"):
    """The array on a device, in a Layout or one of LAYOUTS.

    A broadcast layout keeps only some of the values, so take the reference from `fetch`.
    """
    array = np.asarray(array)
    if isinstance(layout, str):
        layout = layout_of(array.shape, layout)
    filler = 99 if array.dtype.kind in "iub" else np.nan
    flat = np.full(layout.offset + span(layout), filler).astype(array.dtype)
    if array.size:
        _view(flat, layout)[...] = array
    return alias(upload(flat, device), layout)


def fetch(record):
    """A tensor's values, whatever its strides."""
    layout = record._layout
    if 0 in layout.shape:
        return np.empty(layout.shape, record.dtype._numpy)
    flat = download(alias(record, Layout((span(layout),), (1,), layout.offset)))
    return _view(flat, layout._replace(offset=0)).copy()


def run(primitive, inputs, outputs, scalars=()):
    """The values of the outputs, each of which is given as a tensor or as (shape, dtype)."""
    device = inputs[0].device
    records = [empty(*out, device) if isinstance(out, tuple) else out for out in outputs]
    dispatch(primitive, inputs, records, scalars)
    return [fetch(record) for record in records]


def signature(shape, dtype, layout="contiguous"):
    """A tensor for `plan_for`, in a Layout or one of LAYOUTS. It takes no memory."""
    if isinstance(layout, str):
        layout = layout_of(shape, layout)
    return dtype, shape, layout.strides, layout.offset * dtype.size_in_bytes % 16 == 0


def plan_for(gpu_name, primitive, *signatures):
    return make_plan(KNOWN_GPUS[gpu_name], primitive, [operand_like(*x) for x in signatures])


def assert_close(actual, expected, dtype, scale=1.0):
    """Within the dtype's tolerance, relative to each value or to `scale`. NaNs must match."""
    assert actual.dtype == dtype._numpy
    assert actual.shape == np.shape(expected)
    tolerance = TOLERANCES[dtype]
    np.testing.assert_allclose(actual.astype(np.float64), expected, tolerance, tolerance * scale)


def audits(gpu_name, primitive, *signatures):
    """What each launch of the plan compiles to. That raises if one is over the shared memory."""
    plan = plan_for(gpu_name, primitive, *signatures)
    return [audit(launch, plan.gpu) for launch in plan.launches]


def variants(gpu_name, primitive, *signatures):
    """The kernels that the plan would have compiled."""
    return [variant_of(launch) for launch in plan_for(gpu_name, primitive, *signatures).launches]


def argument(launch, name):
    return launch.arguments[launch.kernel.arg_names.index(name)]


def far_apart(columns):
    """Two rows so far apart that a tile's masked rows would count past 2**31."""
    return Layout((2, columns), (2**24 + 2**20, 1), 0)
