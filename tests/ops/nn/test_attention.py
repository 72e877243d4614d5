import tracemalloc

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.core.dispatch import observing
from gputensor.core.primitives import Attention, AttentionBackward
from gputensor.core.tensor import empty
from gputensor.nn.functional.transformer import scaled_dot_product_attention as attention
from gputensor.ops.op import decomposed
from tests.backends.cuda.planners.harness import fetch, place, random_array, shrunk
from tests.ops.nn.attention_reference import (
    assert_near,
    check_attention,
    leaf,
    qkv,
    to_torch,
)

CPU = gt.Device("cpu")


@pytest.fixture(params=["fast", "decomposed"])
def form(request):
    if request.param == "fast":
        yield
    else:
        with decomposed():
            yield


def flags(shape, device):
    return place(random_array(shape, gt.bool), device)


@pytest.mark.parametrize("dtype", [gt.f32, gt.f64, gt.bf16, gt.f16], ids=str)
def test_grouped_heads(device, dtype):
    check_attention(*qkv(device, dtype, 19, 21, heads=(4, 2), batch=2), offset=2)


@pytest.mark.parametrize(
    ("queries", "keys", "offset"),
    [
        (1, 1, 0),
        (127, 63, None),
        (129, 65, None),
        (128, 128, 0),
        (129, 129, 0),
        (65, 257, 62),
        (64, 200, 63),
        (140, 70, -65),
        (20, 30, -20),
        (20, 30, 2**70),
    ],
)
def test_either_side_of_the_tiles(device, queries, keys, offset):
    check_attention(*qkv(device, gt.f16, queries, keys, heads=(1, 1)), offset=offset)


@pytest.mark.parametrize("gpu", ["t4", "a100"])
def test_other_architectures_tiles(gpu):
    check_attention(*qkv(shrunk("emulated", gpu), gt.f16, 40, 70, 128, (1, 1)), offset=31)


@pytest.mark.parametrize(("width", "value_width"), [(1, 1), (24, 40), (150, 7), (16, 130)])
def test_any_head_size(device, width, value_width):
    check_attention(*qkv(device, gt.f32, 5, 7, width, value_width=value_width), offset=1)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "offset", "stepped", "broadcast"])
def test_strides(device, layout):
    check_attention(*qkv(device, gt.f32, 5, 7, batch=2, layout=layout), grad_layout=layout)


@pytest.mark.parametrize("shape", [(35,), (2, 1, 1, 35), (2, 18, 1), (2, 2, 18, 35)])
def test_masks_broadcast(device, shape):
    inputs = qkv(device, gt.f16, 18, 35, batch=2)
    check_attention(*inputs, flags(shape, device), offset=9)
    check_attention(*inputs, place(random_array(shape, gt.f32), device, "transposed"))


def test_a_mask_gets_its_gradient(device):
    check_attention(*qkv(device, gt.f32, 5, 7), leaf((2, 1, 7), gt.f32, device), offset=1, p=0.3)


def test_a_mask_of_huge_finite_numbers_hides_nothing(device):
    mask = np.zeros((3, 4), np.float64)
    mask[0], mask[1, :2], mask[2] = np.finfo(np.float64).min, -np.inf, -np.inf
    check_attention(*qkv(device, gt.f64, 3, 4), place(mask, device))


@pytest.mark.parametrize("scale", [0.7, 0.0, -0.5])
def test_scale(device, scale):
    check_attention(*qkv(device, gt.f32, 5, 7), offset=0, scale=scale)


@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_has_the_mask_of_plain_dropout(device, p):
    check_attention(*qkv(device, gt.f32, 5, 37, heads=(4, 2), batch=2), offset=30, p=p)


def test_dropout_across_blocks(device):
    check_attention(*qkv(device, gt.f16, 130, 70), offset=3, p=0.2)


@pytest.mark.parametrize(
    "sizes", [(150, 300, (6, 3), 2), (40, 50, (4, 4), 20), (9, 3000, (8, 8), 2)]
)
def test_many_cpu_blocks(sizes):
    queries, keys, heads, batch = sizes
    inputs = qkv(CPU, gt.f32, queries, keys, 8, heads, batch)
    check_attention(*inputs, flags((batch, heads[0], 1, keys), CPU), offset=keys - queries, p=0.1)


@pytest.mark.parametrize("dtype", [gt.f64, gt.bf16], ids=str)
def test_the_decomposition(dtype):
    inputs = qkv(CPU, dtype, 9, 21, heads=(4, 2), batch=2)
    with decomposed():
        check_attention(*inputs, flags((2, 1, 9, 21), CPU), offset=gt.tensor(-1), p=0.3)


@pytest.mark.parametrize("offset", [-3, 0, 300, 2**40])
@pytest.mark.parametrize("keys", [512, 520], ids=["every split has keys", "the last have none"])
def test_decoding_splits_the_keys(device, keys, offset):
    inputs = qkv(device, gt.f16, 2, keys, heads=(1, 1), batch=2)
    check_attention(*inputs, offset=gt.tensor(offset))


@pytest.mark.parametrize("offset", [None, -1, 70])
@pytest.mark.parametrize(("keys", "heads"), [(90, (6, 2)), (520, (3, 1)), (30, (40, 2))], ids=str)
def test_decoding_with_grouped_heads(device, keys, heads, offset):
    inputs = qkv(device, gt.f16, 1, keys, heads=heads, batch=2)
    check_attention(*inputs, flags((2, heads[0], 1, keys), device), offset=offset, p=0.2)


def test_heads_that_overflow_the_l2_cache_take_turns(monkeypatch):
    monkeypatch.setattr("gputensor.backends.cuda.planners.attention.MB", 1200)
    check_attention(*qkv(gt.Device("emulated"), gt.f16, 131, 131, heads=(5, 5)), offset=0)


def test_split_keys_with_wide_heads_a_mask_and_dropout(device):
    inputs = qkv(device, gt.f16, 1, 513, heads=(1, 1), value_width=136)
    check_attention(*inputs, flags((513,), device), p=0.2)


def test_the_unfilled_part_of_a_cache_does_no_harm(device, form):
    q, k, v = qkv(device, gt.f32, 3, 8)
    nans = gt.full((1, 1, 30, 16), np.nan)
    position = gt.tensor(5, dtype=gt.i32)
    out = attention(
        q, gt.cat([k, nans], 2), gt.cat([v, nans], 2), is_causal=True, query_offset=position
    )
    position.add_scalar_(3)
    grads, twins = out.backward(), [to_torch(x) for x in (q, k, v)]
    mask = torch.ones(3, 8).tril(5).bool()
    expected = torch.nn.functional.scaled_dot_product_attention(*twins, mask, enable_gqa=True)
    expected.sum().backward()
    assert_near(out, expected, gt.f32)
    for x, twin in zip((q, k, v), twins):
        assert_near(grads[x], twin.grad, gt.f32)


def test_a_query_that_sees_no_key(device, form):
    q, k, v = (
        gt.tensor([[x]]).requires_grad_() for x in ([[1.0], [1]], [[1.0], [1]], [[2.0], [4]])
    )
    out = attention(q, k, v, gt.tensor([[True, True], [False, False]]))
    grads = out.sum().backward()
    found = [fetch(x).ravel().tolist() for x in (out, grads[q], grads[k], grads[v])]
    assert found == [[3, 0], [0, 0], [-0.5, 0.5], [0.5, 0.5]]


def test_huge_scores_and_nan(device, form):
    q = gt.tensor([[[[3e7], [-3e7], [np.nan]]]])
    k, v = gt.tensor([[[[1e5], [2e5], [np.nan]]]]), gt.tensor([[[[1.0], [2], [3]]]])
    np.testing.assert_equal(
        fetch(attention(q, k, v, is_causal=True, scale=0.3)).ravel(), [1, 1, np.nan]
    )


def test_a_batch_of_65536(device):
    if device == "emulated":
        pytest.skip("the emulator takes minutes over so many programs")
    check_attention(*qkv(device, gt.f32, 2, 2, 4, (1, 1), 65536), offset=0)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "width"])
def test_empty_inputs(device, empty):
    sizes = {"batch": 1, "queries": 2, "keys": 3, "width": 4, empty: 0}
    q, k, v = inputs = qkv(device, gt.f32, value_width=2, layout="contiguous", **sizes)
    check_attention(*inputs, offset=0, scale=1.0, grad_layout="contiguous")
    assert attention(q, k, v, dropout_p=0.5).shape == (*q.shape[:3], 2)


def test_results_transpose_back_without_a_copy(device):
    projections, seen = [leaf((2, 5, heads * 16), gt.f32, device) for heads in (4, 2, 2)], []
    grad = gt.ones((2, 5, 64))
    with observing(lambda primitive, *_: seen.append(type(primitive))):
        heads = [x.reshape((2, 5, -1, 16)).transpose(1, 2) for x in projections]
        attention(*heads, enable_gqa=True).transpose(1, 2).reshape((2, 5, 64)).backward(grad)
    assert seen == [Attention, AttentionBackward]


def test_memory_is_linear_in_the_length(device):
    length = 256 if device == "emulated" else 4096
    inputs = qkv(device, gt.f16, length, length, heads=(1, 1))
    device._memory.peak = before = gt.memory_stats().allocated_bytes
    attention(*inputs, is_causal=True).backward()
    assert gt.memory_stats().peak_bytes - before < 6 * length * 16 * 2


def test_numpy_temporaries_are_linear_in_the_length():
    def peak(length):
        inputs, mask = qkv(CPU, gt.f32, length, length), flags((length,), CPU)
        tracemalloc.start()
        try:
            attention(*inputs, mask, 0.1).backward()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2048) < 2.2 * peak(1024)


def test_second_derivatives():
    def gradient_norm(q, k, v, mask):
        out = attention(q, k, v, mask, 0.3, True, query_offset=-1, generator=gt.Generator(1))
        grads = (out * out).sum().backward(create_graph=True)
        return sum((grads[x] * grads[x]).sum() for x in (q, k, v, mask))

    inputs = [*qkv(CPU, gt.f64, 4, 3, 2), leaf((4, 3), gt.f64, CPU)]
    grads = gradient_norm(*inputs).backward()
    steps = [leaf(x.shape, gt.f64, CPU, seed=7).detach() * 1e-6 for x in inputs]
    above, below = (
        gradient_norm(
            *((x + step * sign).detach().requires_grad_() for x, step in zip(inputs, steps))
        )
        for sign in (1, -1)
    )
    predicted = sum((grads[x] * step).sum() for x, step in zip(inputs, steps))
    assert float(above - below) / 2 == pytest.approx(float(predicted), rel=1e-6)


def test_a_checkpoint_repeats_the_dropout(device):
    inputs = qkv(device, gt.f32, 5, 7)

    def gradients(run):
        gt.manual_seed(3)
        grads = run(attention, *inputs, dropout_p=0.5, is_causal=True).backward()
        return [fetch(grads[x]) for x in inputs]

    np.testing.assert_equal(gradients(gt.checkpoint), gradients(lambda f, *a, **k: f(*a, **k)))


def test_meta(form):
    q = empty((2, 4, 5, 8), gt.f32, CPU, meta=True).requires_grad_()
    k, v = gt.zeros((2, 1, 7, 8)), gt.zeros((2, 1, 7, 3))
    out = attention(q, k, v, dropout_p=0.1, is_causal=True)
    grad = out.backward()[q]
    assert (out.is_meta, out.shape, grad.is_meta, grad.shape) == (True, (2, 4, 5, 3), True, q.shape)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda: {"query": gt.zeros((4, 5, 8))}, gt.ShapeError, "four dims"),
        (lambda: {"key": gt.zeros((2, 4, 7, 9))}, gt.ShapeError, "agree in batch and head_dim"),
        (lambda: {"value": gt.zeros((2, 4, 6, 8))}, gt.ShapeError, "only in the last dim"),
        (lambda: {"query": gt.zeros((2, 6, 5, 8))}, gt.ShapeError, "multiple"),
        (lambda: {"query": gt.zeros((2, 8, 5, 8))}, gt.ShapeError, "enable_gqa=True"),
        (lambda: {"key": gt.zeros((2, 4, 7, 8), dtype=gt.f16)}, gt.DTypeError, "cast"),
        (lambda: {"value": None}, gt.KindError, "value must be a tensor"),
        (lambda: {"attn_mask": gt.zeros((2, 7))}, gt.ShapeError, "must broadcast"),
        (lambda: {"attn_mask": gt.zeros(7, dtype=gt.i64)}, gt.KindError, "!= 0"),
        (lambda: {"attn_mask": gt.zeros(7, device="emulated")}, gt.DeviceError, "to_device"),
        (lambda: {"dropout_p": 1.5}, gt.ArgumentError, "from 0 to 1"),
        (lambda: {"scale": np.nan}, gt.ArgumentError, "finite"),
        (lambda: {"query_offset": 2}, gt.ArgumentError, "is_causal=True"),
        (lambda: {"query_offset": gt.tensor([1, 2])}, gt.ShapeError, "rank 0"),
        (lambda: {"query_offset": 1.5}, gt.KindError, "must be an int"),
    ],
)
def test_errors(changes, error, message):
    q, kv = gt.zeros((2, 4, 5, 8)), gt.zeros((2, 4, 7, 8))
    with pytest.raises(error, match=f"scaled_dot_product_attention: .*{message}"):
        attention(**{"query": q, "key": kv, "value": kv, **changes()})
