"""Sharing the CPU's memory with NumPy and PyTorch."""

import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.core.dtypes import ALL_DTYPES
from gputensor.tensors.interop.foreign import look_inside

VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "strided": lambda a: a[1:, 1::2],
    "one element": lambda a: a[2, 1, ...],
    "empty": lambda a: a[:0],
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
each_dtype = pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)


class OnlyDLPack:
    """A library that we have never heard of, from before DLPack 1.0."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def numbers(dtype):
    return np.arange(1, 13).reshape(3, 4).astype(dtype._numpy)


def in_torch(dtype):
    return torch.arange(1, 13).reshape(3, 4).to(getattr(torch, dtype._long_name))


@each_view
@each_dtype
@pytest.mark.parametrize(
    ("make", "convert"),
    [
        (numbers, gt.asarray),
        (in_torch, gt.from_dlpack),
        (in_torch, lambda a: gt.asarray(OnlyDLPack(a), copy=False)),
    ],
    ids=["numpy", "torch", "other"],
)
def test_a_tensor_over_an_array(make, convert, dtype, view):
    whole, expected = make(dtype), numbers(dtype)
    with gt.Device("emulated"):
        x = convert(view(whole))
    assert (x.dtype, x.device, x.tolist()) == (dtype, "cpu", view(expected).tolist())
    x.copy_(x.zeros_like())
    view(expected)[...] = 0
    assert whole.tolist() == expected.tolist()


@each_view
@each_dtype
def test_arrays_over_a_tensor(dtype, view):
    whole = gt.tensor(numbers(dtype))
    arrays = [torch.from_dlpack(view(whole)), np.asarray(view(whole), copy=False)]
    arrays += [torch.from_dlpack(view(whole).__dlpack__())]
    arrays += [] if dtype is gt.bf16 else [np.from_dlpack(view(whole))]
    assert arrays[0].dtype is getattr(torch, dtype._long_name) and arrays[1].dtype == dtype._numpy
    for _ in range(2):
        assert all(array.tolist() == view(whole).tolist() for array in arrays)
        whole.copy_(whole.zeros_like())


def test_numpy_and_tensor_still_copy_unless_told_otherwise():
    x = gt.ones(2)
    copies = np.asarray(x), x.numpy(), np.from_dlpack(x, copy=True), gt.asarray(x, copy=True)
    x += 1
    assert all(each.tolist() == [1, 1] for each in copies) and gt.asarray(x) is x
    with pytest.raises(ValueError, match="copy"):
        np.asarray(x, np.float64, copy=False)


@pytest.mark.parametrize("wrap", [lambda a: a, torch.from_numpy, OnlyDLPack])
def test_the_owner_lives_as_long_as_any_view_and_no_longer(wrap):
    array = np.arange(4.0)
    owner, view = weakref.ref(array), gt.asarray(wrap(array))[2:]
    del array
    gc.collect()
    assert owner() is not None and view.tolist() == [2, 3]
    del view
    assert owner() is None


@pytest.mark.parametrize(
    "export",
    [np.from_dlpack, torch.from_dlpack, lambda x: np.asarray(x, copy=False), gt.Tensor.__dlpack__],
)
def test_an_export_keeps_the_storage(export):
    x = gt.ones(4)
    storage, array = weakref.ref(x.storage()), export(x)
    del x
    assert storage() is not None
    del array
    assert storage() is None


def read_only():
    array = np.arange(6.0)
    array.flags.writeable = False
    return array


def misaligned():
    array = np.zeros(49, np.uint8)[1:].view(np.float64)
    array[:] = range(6)
    return array


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (read_only, "read-only"),
        (lambda: np.broadcast_to(np.arange(3), (2, 3)), "read-only"),
        (lambda: np.arange(6).reshape(2, 3)[::-1, ::2], "negative stride"),
        (lambda: np.arange(6.0).astype(ml_dtypes.bfloat16)[::-1], "negative stride"),
        (lambda: OnlyDLPack(np.arange(6)[::-2]), "negative stride"),
        (misaligned, "misaligned"),
        (lambda: np.array([(1, 2), (3, 4)], "f4, u1")["f0"], "misaligned"),
        (lambda: np.arange(3, dtype=">f4"), ">f4"),
        (lambda: torch.tensor([1 + 2j, 3 + 4j]).conj().imag, "negate"),
        (lambda: [1, 2], "no array"),
    ],
)
def test_what_cannot_be_shared_is_copied_or_refused(make, reason):
    array = make()
    values = getattr(array, "_array", array)
    expected = values.tolist() if hasattr(values, "tolist") else list(values)
    x = gt.asarray(array)
    assert x.tolist() == expected
    x.zero_()
    assert gt.asarray(array).tolist() == expected
    with pytest.raises(ValueError, match=reason):
        gt.asarray(array, copy=False)


def test_dlpacks_flag_for_read_only_memory():
    class Versioned(OnlyDLPack):
        def __dlpack__(self, **options):
            return self._array.__dlpack__(**options)

    with pytest.raises(BufferError, match="read-only"):
        gt.from_dlpack(Versioned(read_only()), copy=False)


def test_another_dtype_or_device_is_a_copy(device):
    array = np.arange(3.0)
    for source in (array, torch.from_numpy(array), gt.asarray(array), [0, 1, 2]):
        x = gt.asarray(source, dtype=gt.f16, device=device)
        assert (x.dtype, x.device, x.tolist()) == (gt.f16, device, [0, 1, 2])
        with pytest.raises(ValueError, match="cannot share"):
            gt.asarray(source, dtype=gt.f16, copy=False)
    assert gt.asarray(np.arange(3, dtype=np.uint64), dtype=gt.i64).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gt.asarray(np.ones(2, complex)), gt.DTypeError, "complex128"),
        (lambda: gt.asarray(torch.ones(2, dtype=torch.cfloat)), gt.DTypeError, "complex64"),
        (lambda: gt.asarray(np.ma.masked_equal([1, 2], 1)), gt.KindError, "masked"),
        (lambda: gt.asarray(torch.ones(2, requires_grad=True)), gt.AutogradError, "detach"),
        (lambda: gt.from_dlpack([1]), gt.KindError, "__dlpack__"),
        (lambda: gt.from_dlpack(np.ones(1).__dlpack__()), gt.KindError, "not a capsule"),
        (lambda: np.from_dlpack(gt.ones(2, requires_grad=True)), BufferError, "detach"),
        (lambda: np.from_dlpack(gt.phantom(2)), gt.MetaTensorError, "meta"),
        (lambda: np.from_dlpack(gt.ones(2, device="emulated")), BufferError, "no GPU memory"),
        (lambda: gt.ones(2).__dlpack__(stream=7), BufferError, "no streams"),
        (lambda: gt.ones(2).__dlpack__(dl_device=(2, 0)), BufferError, "to_device"),
        (lambda: gt.ones(2).cupy(), BufferError, r"cuda\(\)"),
        (lambda: gt.compile(np.from_dlpack)(gt.ones(2)), gt.TraceError, "values"),
        (lambda: gt.compile(lambda: gt.asarray(np.ones(2)))(), gt.TraceError, "outside"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_copy_for_the_host_raises_a_pending_fault(kernel_device):
    x = gt.arange(3.0)
    assert np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(x, device="cpu", copy=False)
    bad = x[gt.tensor([7])]
    with pytest.raises(gt.IndexRangeError):
        np.from_dlpack(bad, device="cpu")


def test_a_dry_run_has_no_memory_to_share():
    with gt.dry_run("h100"):
        x = gt.asarray(np.ones(3), device="cuda")
        assert not hasattr(x, "__cuda_array_interface__")
        with pytest.raises(BufferError, match="no GPU memory"):
            x.cupy()


def test_any_byte_but_zero_counts_as_one_true(device):
    mask = np.array([0, 2, 255, 1], np.uint8).view(bool)  # as in Pillow's 1-bit images
    for x in (gt.tensor(mask), gt.asarray(mask, device=device), gt.asarray(mask).to_device(device)):
        assert x.true_count() == 3
        assert gt.arange(4)[x].tolist() == [1, 2, 3]


@pytest.mark.parametrize(("copy", "flags"), [(None, 0), (True, 2)])
def test_a_capsule_says_whether_it_holds_a_copy(copy, flags):
    capsule = gt.ones(2, device="cpu").__dlpack__(max_version=(1, 0), copy=copy)
    description = ctypes.addressof(look_inside(capsule)[0])
    assert ctypes.c_uint64.from_address(description - 8).value == flags  # as dlpack.h has it
