import numpy as np
import pytest
import torch.nn.functional as T

import gputensor as gt
from gputensor.core.dtypes import bf16, f16, f32, f64, i64
from gputensor.core.layout import Layout
from gputensor.core.primitives import Matmul, PaddedMatmul
from gputensor.core.tensor import empty
from gputensor.nn.functional.losses import linear_cross_entropy
from gputensor.ops.nn import linear_cross_entropy as op
from gputensor.ops.op import decomposed
from gputensor.tensors.dry_runs import dry_run
from tests.backends.cuda.planners.harness import LAYOUTS, TOLERANCES, fetch, random_array, shrunk
from tests.compile_check import check_compiles
from tests.ops.nn.against_torch import (
    assert_matches,
    compare,
    in_torch,
    leaf,
    planning,
    random_labels,
    random_leaf,
    recording_primitives,
    unwritten,
)


@pytest.fixture
def small_chunks(monkeypatch):
    """19 rows make chunks of 8, 8 and 3."""
    monkeypatch.setattr(op, "_ROW_MULTIPLE", 8)
    monkeypatch.setattr(op, "_MOST_CHUNK_BYTES", 1)


def theirs(x, weight, target, bias=None, **options):
    logits = T.linear(x, weight, bias).reshape(-1, len(weight))
    loss = T.cross_entropy(logits, target.reshape(-1), **options)
    return loss.reshape(target.shape) if loss.ndim else loss


def layer(device, rows=(19,), classes=13, width=8, dtype=f32, layout="contiguous"):
    x = random_leaf((*rows, width), dtype, device, layout)
    weight = leaf((random_array((classes, width), f32, 1) / 4).astype(dtype._numpy), device, layout)
    bias = random_leaf((classes,), dtype, device, layout, seed=2)
    return x, weight, random_labels(rows, classes, device, layout=layout), bias


def matmuls(seen):
    return sum(isinstance(primitive, Matmul | PaddedMatmul) for primitive, _ in seen)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("extras", [False, True])
def test_options(device, small_chunks, extras, reduction):
    arguments = layer(device)[: 3 + extras]
    options = {"reduction": reduction, "label_smoothing": 0.2 * extras}
    compare(linear_cross_entropy, theirs, *arguments, **options)


@pytest.mark.parametrize("dtype", [f64, bf16, f16], ids=str)
def test_dtypes(device, small_chunks, dtype):
    # The logits and their gradient are rounded to the dtype, as they would be unfused.
    arguments, tolerance = layer(device, dtype=dtype), 2 * TOLERANCES[dtype]
    loss = compare(linear_cross_entropy, theirs, *arguments, tolerance=tolerance)
    assert loss.dtype is dtype._compute


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(device, layout):
    x, weight, target, bias = layer(device, (3, 4), classes=16, layout=layout)
    if layout == "broadcast":  # along the width: equal rows would give x a gradient of only noise
        weight = leaf(random_array((16, 8), f32), device, Layout((16, 8), (1, 0), 0))
    compare(linear_cross_entropy, theirs, x, weight, target, bias, reduction="none")


@pytest.mark.parametrize(
    ("rows", "classes", "width"),
    [((), 5, 3), ((0,), 5, 3), ((2,), 5, 0), ((2,), 2, 1), ((2,), 4097, 2), ((5,), 16385, 2)],
    ids=str,
)
def test_sizes(device, rows, classes, width):
    arguments = layer(shrunk(device, multiprocessors=1), rows, classes, width)
    compare(linear_cross_entropy, theirs, *arguments, reduction="sum", label_smoothing=0.1)


def test_few_long_rows_are_split(device):
    compare(linear_cross_entropy, theirs, *layer(shrunk(device), (2,), 32769, 2)[:3])


def test_matmuls_are_not_repeated_and_frozen_tensors_cost_none(device, small_chunks):
    x, weight, target, _ = layer(device)
    with recording_primitives() as seen:
        linear_cross_entropy(x, weight, target).backward()
    assert matmuls(seen) == 3 * 3
    for arguments in ((x, weight.detach(), target), (x.detach(), weight, target)):
        with recording_primitives() as seen:
            compare(linear_cross_entropy, theirs, *arguments)
        assert matmuls(seen) == 2 * 3
    with recording_primitives() as seen, gt.no_grad():
        loss = linear_cross_entropy(x, weight, target)
    assert matmuls(seen) == 3
    assert_matches(loss, theirs(*map(in_torch, (x, weight, target))), 1e-5)


def test_the_weight_gradient_is_rounded_once(device, monkeypatch):
    monkeypatch.setattr(op, "_MOST_CHUNK_BYTES", 1)
    monkeypatch.setattr(op, "_ROW_MULTIPLE", 2)
    # The chunks give 256, 1 and 1, and in bf16 256 + 1 is 256.
    x = gt.tensor([[256.0]] * 2 + [[1.0]] * 4, dtype=bf16)
    weight = gt.zeros((2, 1), dtype=bf16, requires_grad=True)
    loss = linear_cross_entropy(x, weight, gt.tensor([1] * 6), reduction="sum")
    assert fetch(loss.backward()[weight]).tolist() == [[258], [-258]]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_f16_gradients_survive_until_the_loss_scale(device, reduction):
    # The second class has probability 1.5e-8, which f16 rounds to 0.
    x = gt.ones((4, 1), dtype=f16)
    weight = gt.tensor([[0.0], [-18.0]], dtype=f16, requires_grad=True)
    loss = linear_cross_entropy(x, weight, gt.tensor([0] * 4), reduction=reduction).mean_all()
    grad = (loss * 2.0**16).backward()[weight]
    assert fetch(grad)[1, 0] == pytest.approx(2**16 * np.exp(-18), rel=2e-3)


def test_f16_sums_do_not_overflow_before_the_mean(device):
    x = gt.tensor([[60000.0]] * 4, dtype=f16)
    weight = gt.zeros((2, 1), dtype=f16, requires_grad=True)
    grad = linear_cross_entropy(x, weight, gt.tensor([0] * 4)).backward()[weight]
    assert fetch(grad).tolist() == [[-30000], [30000]]


def test_a_mean_of_nothing_is_nan_with_no_gradient(device):
    x, weight, *_ = layer(device, (2,))
    loss = linear_cross_entropy(x, weight, gt.tensor([-100, -100]))
    grads = loss.backward()
    assert np.isnan(loss.item())
    assert not fetch(grads[x]).any() and not fetch(grads[weight]).any()


def test_retain_graph(device):
    arguments = layer(device)
    loss = linear_cross_entropy(*arguments)
    first, second = (loss * 2).backward(retain_graph=True), loss.backward()
    for x in arguments[:2]:
        np.testing.assert_array_equal(fetch(first[x]), 2 * fetch(second[x]))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives(device, reduction):
    options = {"reduction": reduction, "label_smoothing": 0.1, "second": True}
    compare(linear_cross_entropy, theirs, *layer(device, (2, 3), dtype=f64), **options)


def test_the_decomposition():
    with decomposed():
        compare(linear_cross_entropy, theirs, *layer(gt.Device("cpu"), dtype=f64), second=True)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_under_checkpoint(device, small_chunks, reduction):
    def checkpointed(*arguments, **options):
        return gt.checkpoint(linear_cross_entropy, *arguments, **options)

    compare(checkpointed, theirs, *layer(device), reduction=reduction)


@pytest.mark.parametrize("written", [0, 1, 3], ids=["input", "weight", "bias"])
def test_a_write_between_forward_and_backward_raises(written):
    arguments = layer(gt.Device("cpu"))
    loss = linear_cross_entropy(*arguments)
    with gt.no_grad():
        arguments[written].add_scalar_(1)
    with pytest.raises(gt.AutogradError, match=r"linear_cross_entropy .* written in place"):
        loss.backward()


@pytest.mark.parametrize("index", [13, -1])
def test_a_target_out_of_range(device, index):
    x, weight, *_ = layer(device, (2,))
    with pytest.raises(gt.IndexRangeError, match=f"linear_cross_entropy: target index {index} "):
        linear_cross_entropy(x, weight, gt.tensor([0, index])).item()


@pytest.mark.parametrize("meta", range(4))
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_meta_tensors(device, small_chunks, meta, reduction):
    arguments = list(layer(device))
    arguments[meta] = empty(arguments[meta].shape, arguments[meta].dtype, device, meta=True)
    loss = linear_cross_entropy(*arguments, reduction=reduction)
    grads = loss.backward()
    assert loss.is_meta
    for x in (arguments[i] for i in (0, 1, 3) if i != meta):
        assert grads[x].is_meta and grads[x].shape == x.shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, w, t, b: (x, w.T, t), gt.ShapeError, r"\(classes, width\)"),
        (lambda x, w, t, b: (x, w, t[1:]), gt.ShapeError, r"target of shape \(19,\)"),
        (lambda x, w, t, b: (x, w, t, b[1:]), gt.ShapeError, r"bias of shape \(13,\)"),
        (lambda x, w, t, b: (x, t, w), gt.KindError, "the weight must be Float"),
        (lambda x, w, t, b: (x.cast(bf16), w, t), gt.DTypeError, "bf16 and f32"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=f"linear_cross_entropy: .*{message}"):
        linear_cross_entropy(*change(*layer(gt.Device("cpu"))))


def test_peak_memory():
    x, weight, target, _ = layer(gt.Device("cpu"), (2048,), 2049, 16)
    counter = x.device._memory
    before = counter.peak = counter.held()
    compare(linear_cross_entropy, theirs, x, weight, target)
    assert counter.peak - before < 0.3 * (2048 * 2049 * 4)


def gpt2_step(dtype=bf16, **options):
    x, weight = unwritten((16, 1024, 768), dtype, True), unwritten((50257, 768), dtype, True)
    linear_cross_entropy(x, weight, unwritten((16, 1024), i64), **options).backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_peak_memory_at_the_size_of_gpt2(reduction):
    with dry_run("h100") as report:
        gpt2_step(reduction=reduction)
    assert report.peak_bytes < 1e9  # the inputs included; all the logits alone are 1.65e9


def test_bytes_moved_at_the_size_of_gpt2():
    with dry_run("h100") as report:
        gpt2_step()
    assert report.bytes_moved < 12e9  # five passes over the logits are 8.2e9


@pytest.mark.parametrize("dtype", [bf16, f32], ids=str)
def test_gpt2_takes_four_to_eight_chunks(dtype):
    with dry_run("h100"), recording_primitives() as seen:
        gpt2_step(dtype)
    assert 4 * 3 <= matmuls(seen) <= 8 * 3


@pytest.mark.parametrize(("gpu", "dtype"), [("h100", bf16), ("a100", bf16), ("h100", f32)], ids=str)
def test_an_odd_vocabulary_keeps_wide_loads(gpu, dtype):
    with planning(gpu) as launches:
        gpt2_step(dtype)
    names = ("matmul", "cross_entropy") if dtype is bf16 else ("cross_entropy",)
    chosen = [launch for launch in launches if launch.kernel.__name__.startswith(names)]
    kernels = [found for _, found in check_compiles(chosen, gpu)]
    assert len(kernels) == (4 if dtype is bf16 else 1)
    for found in kernels:
        assert (found.widest_load, found.widest_store, found.spill_bytes) == (16, 16, 0)
        if found.kernel.startswith("matmul"):
            assert found.matrix_instruction and found.loads_asynchronously


def theirs_capped(x, weight, target, bias, *, softcap, **options):
    return T.cross_entropy(
        softcap * (T.linear(x, weight, bias) / softcap).tanh(), target, **options
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_soft_cap(device, small_chunks, reduction):
    options = {"softcap": 0.7, "reduction": reduction}
    compare(linear_cross_entropy, theirs_capped, *layer(device), **options)
    with decomposed():
        compare(linear_cross_entropy, theirs_capped, *layer(device), **options)


def test_a_soft_cap_has_second_derivatives_and_must_be_positive():
    x, weight, target, _ = layer(gt.Device("cpu"), (3,), 5, 4, f64)

    def gradient(x):
        return gt.grad(lambda x: linear_cross_entropy(x, weight, target, softcap=0.7))(x)

    assert gt.gradcheck(gradient, x)
    for cap in 0, -1.0, float("inf"), float("nan"):
        with pytest.raises(gt.ArgumentError, match="softcap"):
            linear_cross_entropy(x, weight, target, softcap=cap)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_frozen_weight_costs_no_gradient_and_a_cap_no_whole_logits(reduction, softcap):
    rows, width, classes = 8192, 2304, 256000
    with dry_run("h100") as report:
        x = gt.zeros((rows, width), dtype=bf16, requires_grad=True)
        weight, target = gt.zeros((classes, width), dtype=bf16), gt.zeros(rows, dtype=i64)
        report.reset()
        loss = linear_cross_entropy(x, weight, target, reduction=reduction, softcap=softcap)
        loss.sum_all().backward()
        matmul_flops = 2 * rows * width * classes
        assert round(report.flops / matmul_flops) == (2 if reduction == "mean" else 3)
        assert report.peak_bytes - 2 * weight.numel() < 2 * rows * classes / 3
