"""Values on their way in from Python, arrays and bytes, and on their way out."""

import copy
import pickle
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.core.dtypes import ALL_DTYPES


@pytest.mark.parametrize(
    ("data", "dtype", "shape"),
    [
        (1.5, gt.f32, ()),
        (2, gt.i64, ()),
        (True, gt.bool, ()),
        ([[1, 2.5]], gt.f32, (1, 2)),
        ((1, True), gt.i64, (2,)),
        (range(3), gt.i64, (3,)),
        ([], gt.f32, (0,)),
        ([[], []], gt.f32, (2, 0)),
        ([2**63 - 1, -(2**63)], gt.i64, (2,)),
        (np.float64(0.1), gt.f64, ()),
        (np.array([1, 2], ">i2"), gt.i16, (2,)),
        (np.asfortranarray(np.arange(6.0).reshape(2, 3))[::-1], gt.f64, (2, 3)),
        (np.array([1.5], ml_dtypes.bfloat16), gt.bf16, (1,)),
        (torch.tensor([[1.5, 2.0]], dtype=torch.bfloat16).T, gt.bf16, (2, 1)),
        (torch.ones(2, requires_grad=True), gt.f32, (2,)),
    ],
)
def test_data_decides_the_dtype_and_shape(device, data, dtype, shape):
    x = gt.tensor(data)
    assert (x.dtype, x.shape, x.device) == (dtype, shape, device)
    assert x.tolist() == (data if hasattr(data, "tolist") else np.array(data)).tolist()


def test_an_explicit_dtype_converts_without_losing_digits():
    assert gt.tensor([0.1], dtype="float64").item() == 0.1
    assert gt.tensor([2**53 + 1, 1.0], dtype=gt.i64).tolist() == [2**53 + 1, 1]
    assert gt.tensor([2**70], dtype=np.float32).item() == 2.0**70
    assert gt.tensor(np.array([7], np.uint64), dtype=gt.i32).tolist() == [7]
    assert gt.tensor([1e30, float("nan")]).isnan().tolist() == [False, True]


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: gt.tensor([2**63]), OverflowError),
        (lambda: gt.tensor([-1, 2**63]), OverflowError),
        (lambda: gt.tensor([256], dtype=gt.u8), gt.DTypeError),
        (lambda: gt.tensor([float("nan")], dtype=gt.i32), gt.DTypeError),
        (lambda: gt.tensor([[1], [2, 3]]), gt.ShapeError),
        (lambda: gt.tensor(["1"]), gt.KindError),
        (lambda: gt.tensor([1, None]), gt.KindError),
        (lambda: gt.tensor({1: 2}), gt.KindError),
        (lambda: gt.tensor(np.array([1j])), gt.DTypeError),
        (lambda: gt.tensor(np.array([1], np.uint64)), gt.DTypeError),
        (lambda: gt.tensor(np.ma.array([1, 2], mask=[0, 1])), gt.KindError),
        (lambda: gt.tensor([gt.ones(1, requires_grad=True)]), gt.KindError),
        (lambda: gt.tensor([1], requires_grad=True), gt.KindError),
        (lambda: gt.from_slice([1, 2, 3], (2, 2)), gt.ShapeError),
        (lambda: gt.from_bytes(b"123", 1), gt.FormatError),
        (lambda: gt.from_bytes("1234", 1), gt.KindError),
        (lambda: gt.full(2, 0.5, dtype=gt.i32), gt.KindError),
    ],
)
def test_bad_data_is_refused(make, error):
    with pytest.raises(error) as caught:
        make()
    assert isinstance(caught.value, gt.Error)


def test_values_are_copied_both_ways(device):
    array = np.zeros(2, np.float32)
    x = gt.tensor(array)
    array += 1
    x.numpy()[:] = 2
    gt.tensor(x).fill_(3)
    assert x.tolist() == np.asarray(x).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_bytes_and_pickles_hold_the_logical_values(device, dtype):
    x = gt.tensor([[1, 0, 0], [1, 1, 0]], dtype=dtype).T[1:]
    data = x.to_bytes()
    assert len(data) == 4 * dtype.size_in_bytes
    for back in (
        gt.from_bytes(data, (2, 2), dtype=dtype),
        gt.DynTensor.from_bytes(data, dtype.name, (2, 2)),
        pickle.loads(pickle.dumps(x)),
    ):
        assert (type(back), back.dtype, back.device) == (type(x), dtype, device)
        assert back.tolist() == [[0, 1], [0, 0]]


def test_bytes_are_little_endian_and_any_nonzero_byte_is_true(device):
    assert gt.tensor([1.5, -2.0]).to_bytes() == struct.pack("<2f", 1.5, -2.0)
    assert gt.tensor(1.0, dtype=gt.bf16).to_bytes() == b"\x80\x3f"
    mask = gt.from_bytes(b"\x00\x02", 2, dtype=gt.bool)
    assert (mask.to_bytes(), mask.true_count()) == (b"\x00\x01", 1)


def test_a_pickle_of_format_1_opens():
    stored = pickle.loads((Path(__file__).parent / "format_1.pickle").read_bytes())
    weight, meta = stored["weight"], stored["meta"]
    assert (weight.dtype, weight.tolist(), weight.requires_grad) == (gt.bf16, [[1.5, -2]], True)
    assert (meta.is_meta, meta.shape, meta.dtype) == (True, (2, 3), gt.i32)
    assert stored["dtype"] is gt.u8 and stored["device"] is gt.Device("cpu")


def test_copy_shares_and_deepcopy_does_not(device):
    x = gt.ones(2, requires_grad=True)
    shallow, (deep, again) = copy.copy(x), copy.deepcopy([x, x])
    assert shallow.storage() is x.storage() and shallow.backward()[x].tolist() == [1, 1]
    assert deep is again and deep.storage() is not x.storage()
    assert deep.is_leaf and deep.requires_grad and deep.tolist() == [1, 1]


def test_python_protocols(device):
    x = gt.arange(6).reshape(2, 3).T
    assert len(x) == 3 and [row.tolist() for row in x] == [[0, 3], [1, 4], [2, 5]]
    assert x.to_vec() == [0, 3, 1, 4, 2, 5] and (x.item(3), x.item(-1)) == (4, 5)
    assert (int(x[1, 1]), float(x[1, 1]), bool(x[0, 0]), "abc"[x[1, 0]]) == (4, 4.0, False, "b")
    assert f"{gt.scalar(0.25):.1%}" == "25.0%" and gt.scalar(3).to_scalar() == 3
    assert 4 in x and 9 not in x and {x: 1}[x] == 1 and (x == None) is False  # noqa: E711
    for misuse in (bool, float, lambda t: t.item(), lambda t: len(t[0, 0])):
        with pytest.raises(gt.ShapeError):
            misuse(x)
    with pytest.raises(gt.IndexRangeError):
        x.item(6)


def test_looking_at_the_layout():
    x = gt.zeros((2, 3, 4))[1:].transpose(1, 2)
    assert (x.dims, x.rank, x.ndim, x.dim(), x.dim(-1), x.size(1)) == ((1, 4, 3), 3, 3, 3, 3, 4)
    assert (x.stride(), x.stride(2), x.layout.offset, x.numel()) == ((12, 1, 4), 4, 12, 12)
    assert not x.is_contiguous() and x.mT.is_contiguous() and x.storage().nbytes == 96
    assert (x[0, 0, 0].dims0(), x[0, 0].dims1(), x[0].dims2()) == ((), 3, (4, 3))
    assert (x.dims3(), x[None].dims4()) == ((1, 4, 3), (1, 1, 4, 3))
    assert x[None, None].dims5() == (1, 1, 1, 4, 3)
    with pytest.raises(gt.ShapeError, match="dims2"):
        x.dims2()


def test_allclose(device):
    x = gt.tensor([1.0, gt.inf])
    assert x.allclose(gt.tensor([1.000001, gt.inf])) and x.allclose(x + 0.5, atol=0.5)
    for other in ([1.001, gt.inf], [1.0, -gt.inf], [gt.inf, gt.inf]):
        assert not x.allclose(gt.tensor(other))
    with pytest.raises(gt.ShapeError, match=r"gt\.allclose"):
        x.allclose(x[None])
    assert not x.equal(x[None])
    ints = gt.tensor([10, 20])
    assert ints.allclose(ints + 1, atol=1) and not ints.allclose(ints + 2, atol=1)
    assert not gt.tensor([2**60]).equal(gt.tensor([2**60 + 1]))


def test_broadcast_iter():
    pairs = gt.tensor([[1], [2]]).broadcast_iter(gt.tensor([0.5, 1.5]))
    assert (len(pairs), pairs.output_shape) == (4, (2, 2))
    assert list(pairs) == [(1, 0.5), (1, 1.5), (2, 0.5), (2, 1.5)]
    assert gt.ones(2).broadcast_iter(gt.ones(3)) is None
    assert next(gt.ones((10**5, 1)).broadcast_iter(gt.ones(10**5))) == (1, 1)


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_narrowing_never_casts(dtype):
    x = gt.zeros(1, dtype=dtype)
    assert x.as_tensor(dtype) is x
    for other in ALL_DTYPES:
        assert getattr(x, f"is_{other.name}")() is (other is dtype)
        assert getattr(x, f"as_{other.name}")() is (x if other is dtype else None)
        if other is not dtype:
            with pytest.raises(gt.DTypeError):
                x.as_tensor(other)
    for kind in gt.Kind:
        if kind is dtype.kind:
            assert getattr(x, f"as_{kind}")() is x and getattr(x, f"into_{kind}")() is x
        else:
            assert getattr(x, f"as_{kind}")() is None
            with pytest.raises(gt.KindError):
                getattr(x, f"into_{kind}")()


def test_repr_gives_values_dtype_device_and_grad_state():
    x = gt.tensor([1.5, -2], dtype=gt.bf16, requires_grad=True)
    assert repr(x) == "tensor([ 1.5, -2. ], dtype=bf16, device=cpu, requires_grad=True)"
    assert str(x.sum()) == "tensor(-0.5, dtype=bf16, device=cpu, op=sum)"
    assert repr(gt.phantom((2, 3))) == "tensor(meta, shape=(2, 3), dtype=f32, device=cpu)"
    assert repr(gt.trues((0, 2))) == "tensor([], shape=(0, 2), dtype=bool, device=cpu)"


def test_only_what_repr_shows_leaves_the_device(device, monkeypatch):
    array, sizes = np.arange(40 * 50).reshape(40, 50).T, []
    x, download = gt.tensor(array.T).T, device._backend.download
    monkeypatch.setattr(device._backend, "download", lambda *a: sizes.append(a[2]) or download(*a))
    assert np.array2string(array, separator=", ", prefix="tensor(") in repr(x)
    assert "..." in repr(x[:1, :1].broadcast_as((10**5,) * 3)) and max(sizes) <= 8 * 7**3


@pytest.mark.parametrize("rows", [[1], [1, 2]])
def test_an_int_tensor_indexes_a_numpy_array_as_an_array_would(rows):
    array = np.arange(6).reshape(3, 2)
    assert array[gt.tensor(rows)].tolist() == array[rows].tolist()
    assert array[gt.tensor(1)].tolist() == [2, 3]


def test_a_list_of_arrays_keeps_their_dtype():
    assert gt.tensor([np.array([0.1]), np.array([1e300])]).to_vec() == [0.1, 1e300]
    assert gt.tensor([np.float64(0.1), 0.2]).dtype is gt.f64


def test_a_copy_of_a_tensor_stays_on_its_device():
    x = gt.ones(2, device="emulated")
    assert gt.tensor(x).device == "emulated" and gt.tensor(x, device="cpu").device == "cpu"


def test_a_tensor_of_rank_0_formats_as_its_number():
    assert f"{gt.tensor(1.5)} {gt.tensor(True)}" == "1.5 True"
    assert all(f"{x}" == repr(x) for x in (gt.ones(1), gt.phantom(())))


def test_comparing_with_a_torch_tensor_is_an_error_and_not_false():
    with pytest.raises(gt.KindError, match=r"gt\.tensor"):
        _ = gt.ones(2) == torch.ones(2)


def test_a_refused_copy_leaves_a_meta_tensor_meta():
    meta = gt.phantom(3)
    with pytest.raises(gt.ShapeError, match="broadcast view"):
        meta.expand(2, 3).copy_(gt.ones((2, 3)))
    assert meta.is_meta


@pytest.mark.parametrize(
    "data",
    [
        [np.float64(0.1)],
        [[1, 0.5], [2, np.float64(0.1)]],
        [np.array([0.1]), [0.2]],
        [np.array([0.5], np.float32), [0.25]],
        [np.float32(0.5), 0.25],
        [torch.tensor(0.1, dtype=torch.float64)],
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")
def test_a_list_keeps_the_precision_of_its_f64_values(data):
    made, expected = gt.tensor(data).numpy(), torch.tensor(data).numpy()
    assert made.dtype == expected.dtype and made.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "function", [gt.relu, gt.from_vec_u8, gt.FloatTensor.log_, gt.Tensor.as_f16, gt.Tensor.is_bool]
)
def test_functions_that_a_factory_made_can_be_pickled(function):
    assert pickle.loads(pickle.dumps(function)) is function
