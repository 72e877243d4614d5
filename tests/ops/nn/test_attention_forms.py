"""Windows, soft caps and packed documents."""

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.nn.functional.transformer import scaled_dot_product_attention as attention
from gputensor.ops.op import decomposed
from tests.backends.cuda.planners.harness import place, random_array, shrunk
from tests.ops.nn.attention_reference import (
    assert_near,
    changed,
    check_attention,
    leaf,
    qkv,
    to_torch,
)

CPU = gt.Device("cpu")


def starts_of(*rows):
    """For rows of documents with these lengths."""
    return np.array([np.repeat(np.cumsum([0, *lengths[:-1]]), lengths) for lengths in rows])


def check_everything_at_once(device, dtype, mask, offset):
    starts = place(starts_of([7, 1, 11], [12, 7]).astype(np.int32), device)
    inputs = qkv(device, dtype, 19, 21, heads=(4, 2), batch=2)
    check_attention(
        *inputs, mask, offset=offset, p=0.2, window=6, softcap=1.5, document_starts=starts
    )


@pytest.mark.parametrize("dtype", [gt.f32, gt.f64, gt.bf16], ids=str)
def test_everything_at_once(device, dtype):
    check_everything_at_once(device, dtype, place(random_array((2, 1, 1, 21), gt.bool), device), 2)


def test_the_decomposition():
    with decomposed():
        check_everything_at_once(CPU, gt.f64, leaf((19, 21), gt.f64, CPU), gt.tensor(2))


@pytest.mark.parametrize(
    ("queries", "keys", "offset", "window"),
    [
        (200, 200, 0, 1),
        (200, 200, 0, 64),
        (200, 200, 0, 65),
        (260, 260, 0, 130),
        (70, 270, 200, 74),
        (140, 70, -65, 9),
        (20, 30, 40, 25),
        (20, 30, 2**70, 5),
        (20, 30, 0, 2**70),
    ],
)
def test_windows(device, queries, keys, offset, window):
    check_attention(*qkv(device, gt.f16, queries, keys), offset=offset, window=window)


@pytest.mark.parametrize("offset", [-(2**63), -1, 5, 700, 1500, 2**63 - 1])
@pytest.mark.parametrize(("queries", "window"), [(1, 40), (1, 600), (3, 600), (2, 2**40)])
def test_decoding_with_a_window(device, queries, window, offset):
    q, k, v = (x.detach() for x in qkv(device, gt.f16, queries, 1100))
    starts = gt.full((1, queries), 130, dtype=gt.i64) if offset == 700 else None
    options = {"is_causal": True, "window": window, "document_starts": starts, "softcap": 2.0}
    out = attention(q, k, v, query_offset=gt.tensor(offset), **options)
    position, key = np.arange(queries, dtype=object)[:, None] + offset, np.arange(1100)
    seen = (key <= position) & (key > position - window) & (key >= (starts is not None) * 130)
    q, k, v = map(to_torch, (q, k, v))
    scores = (2 * (q @ k.mT / 8).tanh()).masked_fill(~torch.tensor(seen), -np.inf)
    assert_near(out, scores.softmax(-1).nan_to_num() @ v, gt.f16)


@pytest.mark.parametrize("dtype", [gt.bf16, gt.f16], ids=str)
@pytest.mark.parametrize("window", [None, 70])
def test_documents(device, dtype, window):
    starts = place(starts_of([63, 1, 65, 141], [128, 127, 15]), device, "transposed")
    inputs = qkv(device, dtype, 270, 270, batch=2)
    check_attention(*inputs, offset=0, document_starts=starts, window=window, p=0.1)


@pytest.mark.parametrize("seed", range(6))
def test_starts_may_hold_anything(device, seed):
    rng = np.random.default_rng(seed)
    starts = np.repeat(rng.integers(-20, 230, 15), 14) if seed % 2 else starts_of([70] * 3)[0]
    starts[rng.integers(0, 210, 4)] = [-(2**63), 2**63 - 1, 2**32 + 1, 3]
    inputs = qkv(shrunk(device, ("h100", "a100")[seed % 3 == 0]), gt.f16, 210, 220, batch=2)
    starts = place(starts[None], inputs[0].device)
    check_attention(*inputs, offset=int(rng.integers(-20, 20)), document_starts=starts)


@pytest.mark.parametrize("dtype", [gt.u8, gt.i8, gt.u32], ids=str)
def test_starts_of_any_int_dtype(device, dtype):
    starts = place(np.array([[0, 0, 2, -1, 2]]).astype(dtype._numpy), device)
    inputs = qkv(device, gt.f32, 5, 300)
    check_attention(*inputs, offset=295, document_starts=starts)
    with decomposed():
        check_attention(*inputs, offset=295, document_starts=starts)


def test_documents_among_padding_and_split_keys(device):
    mask = place((np.arange(900) >= 330) & (np.arange(900) < 880), device)
    starts = place(np.repeat([[200, 870]], 10, 1), device)
    inputs = qkv(device, gt.bf16, 20, 900, heads=(1, 1))
    check_attention(*inputs, mask, offset=880, document_starts=starts)


def test_a_far_row_in_a_later_head_and_document(device):
    q, k, v = qkv(device, gt.f16, 200, 200)
    q = changed(q, lambda values: values.__setitem__((0, 1, 199, 0), 8000))
    k = changed(k, lambda values: values[..., 0].fill(1))
    check_attention(q, k, v, offset=0, document_starts=place(starts_of([130, 70]), device))


@pytest.mark.parametrize("width", [80, 96, 256, 300])
def test_the_head_sizes_of_models(device, width):
    starts = place(starts_of([35, 35]), device)
    inputs = qkv(device, gt.bf16, 70, 70, width)
    check_attention(*inputs, offset=0, window=20, softcap=5.0, document_starts=starts)


@pytest.mark.parametrize(("cap", "scale"), [(50, 1.0), (0.01, None), (1e20, None), (3, -2), (3, 0)])
def test_soft_caps(device, cap, scale):
    bias = place(random_array((9, 11), gt.f32), device)
    check_attention(*qkv(device, gt.f32, 9, 11), bias, softcap=cap, scale=scale)


def test_numbers_may_change_between_calls(device):
    inputs = qkv(device, gt.f32, 9, 9)
    for window, cap in (3, 1.0), (3, 2.0), (3, 0.5), (4, 0.5):
        check_attention(*inputs, offset=0, window=window, softcap=cap)


def test_one_compiled_step_serves_every_packing(device):
    def step(q, k, v, starts):
        out = attention(q, k, v, is_causal=True, window=90, softcap=4.0, document_starts=starts)
        grads = (out * out).sum().backward()
        return out.detach(), grads[q], grads[k], grads[v]

    inputs = qkv(device, gt.f16, 140, 140, heads=(1, 1))
    compiled = gt.compile(step)
    for lengths in [70, 70], [70, 70], [140], [1, 130, 9]:
        starts = place(starts_of(lengths), device)
        for found, expected in zip(compiled(*inputs, starts), step(*inputs, starts)):
            assert_near(found, to_torch(expected), gt.f16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda: {"window": 0}, gt.ArgumentError, "at least 1"),
        (lambda: {"window": 2.5}, gt.KindError, "must be an int"),
        (lambda: {"window": 2, "is_causal": False}, gt.ArgumentError, "is_causal=True"),
        (lambda: {"softcap": 0.0}, gt.ArgumentError, "None for no cap"),
        (lambda: {"softcap": np.nan}, gt.ArgumentError, "None for no cap"),
        (lambda: {"document_starts": gt.zeros((2, 5))}, gt.KindError, "document_starts"),
        (lambda: {"document_starts": gt.arange(5)}, gt.ShapeError, "batch or 1, queries"),
        (
            lambda: {"document_starts": gt.arange(5)[None], "is_causal": False},
            gt.ArgumentError,
            "is_causal=True",
        ),
    ],
)
def test_errors(changes, error, message):
    x = gt.zeros((2, 4, 5, 8))
    with pytest.raises(error, match=f"scaled_dot_product_attention: .*{message}"):
        attention(x, x, x, **{"is_causal": True, **changes()})
