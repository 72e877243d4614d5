"""Sharing a GPU's memory. Nothing here makes CuPy compute, so it also runs on the stand-in."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import gputensor as gt

pytestmark = pytest.mark.gpu

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def cupy():
    import cupy

    with gt.Device("cuda"):
        yield cupy
        gt.synchronize()


def only_dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


def only_interface(array):
    interface = array.__cuda_array_interface__
    return SimpleNamespace(__cuda_array_interface__=interface, dtype=array.dtype, owner=array)


IMPORTS = {
    "cupy": gt.asarray,
    "dlpack": lambda array: gt.from_dlpack(only_dlpack(array)),
    "interface": lambda array: gt.asarray(only_interface(array)),
}
EXPORTS = {
    "cupy": lambda cupy, x: x.cupy(),
    "dlpack": lambda cupy, x: cupy.from_dlpack(x),
    "asarray": lambda cupy, x: cupy.asarray(x),
}
each_import = pytest.mark.parametrize("convert", IMPORTS.values(), ids=IMPORTS)
each_export = pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
each_dtype = pytest.mark.parametrize("dtype", [gt.f32, gt.bf16], ids=str)


def pinned(cupy, values):
    """A copy from such memory is only queued."""
    array = np.frombuffer(cupy.cuda.alloc_pinned_memory(values.nbytes), values.dtype, values.size)
    array[:] = values.ravel()
    return array.reshape(values.shape)


def uploaded(cupy, values):
    array = cupy.empty(values.shape, values.dtype)
    array.set(values)
    return array


@each_import
@each_dtype
def test_a_tensor_over_a_strided_array(cupy, convert, dtype):
    expected = VALUES.astype(dtype._numpy)
    array = uploaded(cupy, expected)
    x = convert(array.T[1::2, 1:])
    assert (x.device, x.dtype) == ("cuda:0", dtype)
    x += 100
    expected.T[1::2, 1:] += 100
    assert array.get().tolist() == expected.tolist()
    assert convert(array[:0]).shape == (0, 4)


@each_export
@each_dtype
def test_an_array_over_a_strided_tensor(cupy, export, dtype):
    x = gt.tensor(VALUES, dtype=dtype)
    array = export(cupy, x.T[1:])
    assert (array.shape, array.dtype) == ((3, 3), dtype._numpy)
    assert array.strides == (dtype.size_in_bytes, 4 * dtype.size_in_bytes)
    array[:, 1].set(np.full(3, -1, dtype._numpy))
    assert x[1].tolist() == [4, -1, -1, -1]
    assert export(cupy, x[:0]).shape == (0, 4) and export(cupy, x[2, 3]).get() == 11
    assert gt.asarray(array).storage() is x.storage()


@each_import
def test_our_stream_waits_for_the_producers(cupy, convert):
    source = pinned(cupy, VALUES)
    with cupy.cuda.Stream(non_blocking=True) as side:
        array = cupy.empty((3, 4), np.float32)
        array.set(source, side)
        x = convert(array)
    assert (x + 1).tolist() == (VALUES + 1).tolist()


@each_export
@each_dtype
def test_the_consumers_stream_waits_for_ours(cupy, export, dtype):
    x = gt.tensor(VALUES, dtype=dtype) + 1
    with cupy.cuda.Stream(non_blocking=True):
        assert export(cupy, x).get().tolist() == (VALUES + 1).tolist()


@each_import
def test_the_producer_cannot_reuse_memory_that_queued_work_needs(cupy, convert):
    zeros = pinned(cupy, VALUES * 0)
    with cupy.cuda.Stream(non_blocking=True) as side:
        array = uploaded(cupy, VALUES)
        owner, result = weakref.ref(array), convert(array) + 1
        del array
        other = cupy.empty((3, 4), np.float32)
        other.set(zeros, side)
        side.synchronize()
    assert result.tolist() == (VALUES + 1).tolist()
    assert owner() is None


@pytest.mark.parametrize("wrap", [lambda array: array, only_dlpack, only_interface])
@pytest.mark.parametrize("reason", [{"copy": True}, {"dtype": gt.f64}], ids=str)
def test_the_producer_may_refill_an_array_that_was_copied(cupy, wrap, reason):
    zeros = pinned(cupy, VALUES * 0)
    with cupy.cuda.Stream(non_blocking=True) as side:
        array = uploaded(cupy, VALUES)
        copied = gt.asarray(wrap(array), **reason)
        array.set(zeros, side)
        side.synchronize()
    assert copied.tolist() == VALUES.tolist()


@pytest.mark.parametrize("stream", [-2, 1.0, "default"])
def test_what_is_no_stream_never_reaches_cuda(cupy, stream):
    with pytest.raises(BufferError, match="stream must be"):
        gt.ones(2).__dlpack__(stream=stream)


@each_export
def test_an_export_keeps_the_storage(cupy, export):
    x = gt.ones(4)
    storage, array = weakref.ref(x.storage()), export(cupy, x)
    del x
    assert gt.zeros(4).tolist() == [0] * 4 and array.get().tolist() == [1] * 4
    del array
    assert storage() is None


@each_export
def test_a_pending_fault_is_raised_at_export(cupy, export):
    bad = gt.arange(3.0)[gt.tensor([5])]
    with pytest.raises(gt.IndexRangeError, match="index 5"):
        export(cupy, bad)


def test_a_tensor_that_requires_grad_is_not_shared(cupy):
    w = gt.ones(2, requires_grad=True)
    for export in (gt.Tensor.cupy, cupy.from_dlpack):
        with pytest.raises(BufferError, match="detach"):
            export(w)
    array = uploaded(cupy, np.ones(2, np.float32))
    for mix in (lambda: array + w, lambda: w + array, lambda: cupy.add(array, w)):
        with pytest.raises(TypeError):
            mix()
    assert cupy.asarray(w).data.ptr != w.detach().cupy().data.ptr
    assert cupy.from_dlpack(w.detach(), copy=True).data.ptr != w.detach().cupy().data.ptr


def test_what_cannot_be_shared_is_copied_on_the_gpu(cupy):
    raw = np.random.default_rng(0).integers(0, 256, 64, np.uint8)
    on_gpu = uploaded(cupy, raw)
    for start, strides in ((1, (12, 4)), (0, (18, 5)), (24, (-16, 4)), (35, (-15, -6))):
        array = cupy.ndarray((2, 3), np.int32, on_gpu.data + start, strides)
        expected = np.ndarray((2, 3), np.int32, raw, start, strides)
        assert gt.asarray(array).tolist() == expected.tolist()
        with pytest.raises(ValueError, match=r"misaligned|negative stride"):
            gt.asarray(array, copy=False)

    read_only = only_interface(on_gpu)
    read_only.__cuda_array_interface__["data"] = on_gpu.data.ptr, True
    gt.asarray(read_only).zero_()
    assert gt.asarray(on_gpu, device="cpu", dtype=gt.i32).tolist() == raw.tolist()


def test_compiled_code_on_arrays_that_start_off_a_16_byte_boundary(cupy):
    array = uploaded(cupy, np.ones(65, np.float32))
    state, source = gt.from_dlpack(only_dlpack(array[1:33])), gt.asarray(array[33:])
    step = gt.compile(lambda x: state.add_(x * 2).sum() + x.max())
    assert [step(source).item() for _ in range(4)] == [97, 161, 225, 289]
    assert array.get().tolist() == [1] + [9] * 32 + [1] * 32


def test_a_checkpoint_notices_an_array_that_changed(cupy):
    array, w = uploaded(cupy, VALUES), gt.ones((3, 4), requires_grad=True)
    same, changed = (gt.checkpoint(lambda x: x * gt.asarray(array), w) for _ in range(2))
    assert same.backward()[w].tolist() == VALUES.tolist()
    array.set(VALUES + 1)
    with pytest.raises(gt.AutogradError):
        changed.backward()


@each_import
def test_a_gpu_that_is_not_selected(cupy, convert):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        array = uploaded(cupy, VALUES)
    x = convert(array) + 1
    assert x.device == "cuda:1" and x.__dlpack_device__() == (2, 1)
    exported = x.cupy()
    assert cupy.cuda.Device().id == 0 and exported.device.id == 1
    assert exported.get().tolist() == (VALUES + 1).tolist()
