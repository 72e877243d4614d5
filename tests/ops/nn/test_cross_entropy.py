import numpy as np
import pytest
import torch
import torch.nn.functional as T

import gputensor as gt
from gputensor.core.dtypes import bf16, f16, f32, f64, i64
from gputensor.core.tensor import empty
from gputensor.nn.functional.losses import cross_entropy, nll_loss
from gputensor.ops.op import decomposed
from tests.backends.cuda.planners.harness import LAYOUTS, fetch, place, random_array, shrunk
from tests.compile_check import check_compiles
from tests.ops.nn.against_torch import (
    compare,
    leaf,
    planning,
    random_labels,
    random_leaf,
    recording_primitives,
    unwritten,
)

INF = np.inf


def class_weights(classes, device, dtype=f32, layout="contiguous"):
    return place(
        (0.5 + np.abs(random_array((classes,), f64, 3))).astype(dtype._numpy), device, layout
    )


def check(device, shape, dtype=f32, layout="contiguous", weighted=False, **options):
    classes, rows = (shape[1], shape[:1] + shape[2:]) if len(shape) > 1 else (shape[0], ())
    x = random_leaf(shape, dtype, device, layout)
    target = random_labels(rows, classes, device, layout=layout)
    weight = class_weights(classes, device, dtype, layout) if weighted else None
    return compare(cross_entropy, T.cross_entropy, x, target, weight, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
def test_options(device, weighted, smoothing, reduction):
    check(device, (9, 7), weighted=weighted, label_smoothing=smoothing, reduction=reduction)


@pytest.mark.parametrize("dtype", [f64, bf16, f16], ids=str)
def test_dtypes(device, dtype):
    loss = check(device, (9, 48), dtype, weighted=True, label_smoothing=0.1)
    assert loss.dtype is dtype._compute


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    check(device, (3, 5, 2, 4), layout=layout, weighted=True, reduction="none")


def test_transposed_logits_get_their_gradient_without_a_copy(device):
    x, target = random_leaf((2, 6, 5), f32, device), random_labels((2, 6), 5, device)

    def along_last(loss):
        return lambda x, target: loss(x.transpose(1, 2), target)

    compare(along_last(cross_entropy), along_last(T.cross_entropy), x, target)
    with recording_primitives() as seen:
        along_last(cross_entropy)(x, target).backward()
    assert type(seen[-1][0]).__name__ == "CrossEntropyBackward"


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((5,), "contiguous"),
        ((255, 8), "contiguous"),
        ((257, 8), "contiguous"),
        ((65, 9), "contiguous"),
        ((4, 4096), "contiguous"),
        ((4, 4097), "contiguous"),
        ((2, 32769), "stepped"),  # split
        ((9, 20479), "contiguous"),  # rows start at every alignment
        ((2, 32771), "contiguous"),  # and split
        ((17, 256), "transposed"),
        ((17, 257), "transposed"),
        ((5, 2100), "transposed"),  # split
    ],
    ids=str,
)
def test_sizes_about_the_blocks(device, shape, layout):
    check(shrunk(device), shape, layout=layout, weighted=True, label_smoothing=0.1)


def test_labels_where_an_odd_row_wraps_round(device):
    x = random_leaf((8, 16385), bf16, shrunk(device))
    target = place(np.array([0, 6, 0, 5, 16384, 2, 16383, 0]), x.device)
    compare(cross_entropy, T.cross_entropy, x, target, reduction="none")


def test_split_rows_without_smoothing(device):
    check(shrunk(device), (2, 32769))


@pytest.mark.parametrize("dtype", ["u8", "i8", "i16", "u16", "i32", "u32"])
def test_any_int_target(device, dtype):
    target = gt.tensor([4, 0, 100], dtype=dtype)
    x = random_leaf((3, 5), f32, device)
    compare(cross_entropy, T.cross_entropy, x, target, ignore_index=100)


def test_an_unsigned_target_is_not_the_default_ignore_index(device):
    target = gt.tensor([156, 1], dtype="u8")  # the bits of -100
    compare(cross_entropy, T.cross_entropy, random_leaf((2, 200), f32, device), target)


def test_ignore_index_may_be_a_class(device):
    x = random_leaf((3, 5), f32, device)
    compare(cross_entropy, T.cross_entropy, x, gt.tensor([4, 0, 2]), ignore_index=0)


@pytest.mark.parametrize("classes", [5, 32769])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_ruled_out_classes(device, classes, smoothing):
    x = random_array((2, classes), f32)
    x[:, :-2] = -INF
    device = shrunk(device)
    target = place(np.array([classes - 1, 0]), device)
    options = {"reduction": "none", "label_smoothing": smoothing}
    loss = compare(cross_entropy, T.cross_entropy, leaf(x, device), target, **options)
    assert np.isfinite(fetch(loss)).tolist() == [not smoothing, False]


def test_rows_without_a_distribution_give_nan(device):
    x = gt.tensor([[-INF, -INF], [INF, 0.0], [0.0, np.nan], [1e30, -1e30]])
    losses = fetch(cross_entropy(x, gt.tensor([0, 1, 0, 0]), reduction="none"))
    np.testing.assert_array_equal(losses, [np.nan, np.nan, np.nan, 0])


def test_a_common_offset_costs_no_accuracy(device):
    x = leaf(random_array((4, 300), f32) + np.float32(1e5), device)
    target = random_labels((4,), 300, device)
    compare(cross_entropy, T.cross_entropy, x, target, label_smoothing=0.5)


@pytest.mark.parametrize("create_graph", [False, True])
def test_ignored_rows_may_hold_anything(device, create_graph):
    x = gt.tensor([[np.nan, INF], [-INF, -INF], [0.0, 0.0]], requires_grad=True)
    loss = cross_entropy(x, gt.tensor([-100, -100, 1]), label_smoothing=0.5)
    assert loss.item() == pytest.approx(np.log(2))
    assert fetch(loss.backward(create_graph=create_graph)[x]).tolist() == [
        [0, 0],
        [0, 0],
        [0.25, -0.25],
    ]


@pytest.mark.parametrize("rows", [0, 2])
def test_a_mean_of_nothing_is_nan_with_no_gradient(device, rows):
    x = random_leaf((rows, 3), f32, device)
    loss = cross_entropy(x, place(np.full(rows, -100), device))
    assert np.isnan(loss.item())
    assert fetch(loss.backward()[x]).tolist() == [[0, 0, 0]] * rows


@pytest.mark.parametrize("loss", [cross_entropy, nll_loss])
@pytest.mark.parametrize("index", [5, -1, 2**32])
def test_a_target_out_of_range(device, loss, index):
    x = gt.zeros((2, 5))
    with pytest.raises(gt.IndexRangeError, match=f"{loss.__name__}: target index {index} .* 5 cl"):
        loss(x, gt.tensor([0, index])).item()
    assert np.isfinite(loss(x, gt.tensor([0, 4])).item())


def test_nothing_is_read_back_until_asked(kernel_device):
    x = random_leaf((2, 5), f32, kernel_device)
    cross_entropy(x, gt.tensor([0, 5])).backward()
    with pytest.raises(gt.IndexRangeError):
        gt.synchronize()


@pytest.mark.parametrize("weighted", [False, True])
def test_second_derivatives(device, weighted):
    check(device, (4, 5, 2), f64, weighted=weighted, label_smoothing=0.1 * weighted, second=True)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_the_decomposition(smoothing):
    with decomposed():
        check(
            gt.Device("cpu"), (4, 5, 2), f64, weighted=True, label_smoothing=smoothing, second=True
        )


def test_class_weights_can_be_learned():
    x, target = random_leaf((6, 4), f64, gt.Device("cpu")), gt.tensor([0, 3, -100, 3, 1, 0])
    weight = class_weights(4, x.device, f64).requires_grad_()

    def theirs(x, target, weight, label_smoothing):
        counted = target >= 0
        q = T.one_hot(target[counted], 4).double() * (1 - label_smoothing) + label_smoothing / 4
        return -(weight * q * x[counted].log_softmax(-1)).sum() / weight[target[counted]].sum()

    compare(cross_entropy, theirs, x, target, weight, label_smoothing=0.3)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_probability_targets(device, reduction):
    x = random_leaf((3, 5, 2), f32, device)
    target = leaf(torch.tensor(random_array(x.shape, f32, 1)).softmax(1).numpy(), device)
    options = {"reduction": reduction, "label_smoothing": 0.1}
    compare(cross_entropy, T.cross_entropy, x, target, class_weights(5, device), **options)


def test_a_ruled_out_class_of_no_probability_costs_nothing():
    loss = cross_entropy(gt.tensor([[0.0, 0.0, -INF]]), gt.tensor([[0.5, 0.5, 0.0]]))
    assert loss.item() == pytest.approx(np.log(2))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5,), (3, 5, 2)], ids=str)
def test_nll_loss(device, shape, reduction):
    x, target = (
        random_leaf(shape, f32, device),
        random_labels(shape[::2][: len(shape) - 1], 5, device),
    )
    compare(nll_loss, T.nll_loss, x, target, class_weights(5, device), reduction=reduction)


@pytest.mark.parametrize("loss", [cross_entropy, nll_loss])
def test_meta_tensors(loss):
    cpu = gt.Device("cpu")
    x = empty((3, 5, 2), bf16, cpu, meta=True).requires_grad_()
    out = loss(x, empty((3, 2), i64, cpu, meta=True))
    assert (out.is_meta, out.shape, out.dtype) == (True, (), f32)
    assert out.backward()[x].shape == x.shape


def ints(*shape):
    return gt.zeros(shape, dtype=i64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: cross_entropy(x, ints(2, 3)), gt.ShapeError, r"input.reshape\(-1, 5\)"),
        (lambda x: cross_entropy(x, ints(2)), gt.ShapeError, r"target of shape \(2, 5\)"),
        (lambda x: cross_entropy(x, ints(2, 3, 5)), gt.ShapeError, "cast_float"),
        (lambda x: cross_entropy(x, gt.zeros((2, 5))), gt.KindError, "cast_int"),
        (lambda x: cross_entropy(x, x, ignore_index=0), gt.KindError, "ignore_index"),
        (lambda x: cross_entropy(x, [1, 2]), gt.KindError, "must be a tensor"),
        (lambda x: cross_entropy(x[:, :0], ints(2, 5)), gt.ShapeError, "no classes"),
        (lambda x: cross_entropy(x, ints(2, 5), gt.ones(5)), gt.ShapeError, "each class: 3"),
        (lambda x: cross_entropy(x, ints(2, 5), reduction="avg"), gt.ArgumentError, "'avg'"),
        (lambda x: cross_entropy(x, ints(2, 5), label_smoothing=2), gt.ArgumentError, "0 to 1"),
        (lambda x: cross_entropy(x.to_device("emulated"), ints(2, 5)), gt.DeviceError, "emulated"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=f"cross_entropy: .*{message}"):
        call(gt.zeros((2, 3, 5)))


def launches_of(gpu, shape, dtype, weighted=False, **options):
    with planning(gpu) as launches:
        x, target = unwritten(shape, dtype, True), unwritten(shape[:1] + shape[2:], i64)
        weight = unwritten(shape[1:2], f32) if weighted else None
        cross_entropy(x, target, weight, **options).backward()
    return [launch for launch in launches if launch.kernel.fn.__module__.endswith(".softmax")]


@pytest.mark.parametrize("shape", [(1, 2**24), (64, 2**18), (2**21, 8), (16, 16, 2**16)], ids=str)
def test_64_mb_fill_the_gpu(shape):
    scan, *_, backward = launches_of("h100", shape, f32)
    assert min(scan.programs, backward.programs) >= 132


@pytest.mark.parametrize(
    ("gpu", "shape", "dtype", "extras"),
    [
        ("h100", (16384, 49152), bf16, False),
        ("a100", (16384, 49152), bf16, False),
        ("h100", (4096, 1000), f32, True),
        ("h100", (4, 2**20), bf16, True),
        ("h100", (16, 21, 4096), f32, False),
    ],
    ids=str,
)
def test_compiled_code(gpu, shape, dtype, extras):
    launches = launches_of(gpu, shape, dtype, extras, label_smoothing=0.1 * extras)
    scan, *_, backward = kernels = [found for _, found in check_compiles(launches, gpu)]
    assert not any(found.spill_bytes for found in kernels)
    assert (scan.widest_load, backward.widest_load, backward.widest_store) == (16, 16, 16)
