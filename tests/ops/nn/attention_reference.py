"""Compares an op and its gradients with float64 PyTorch, on the values that a device holds."""

import numpy as np
import torch

import gputensor as gt
from gputensor.core.layout import permute, row_major
from gputensor.nn.functional.transformer import dropout, scaled_dot_product_attention
from tests.backends.cuda.planners.harness import fetch, place, random_array

# Halves are rounded between attention's two products, and again in the saved result.
TOLERANCES = {gt.f16: 3e-3, gt.bf16: 2e-2, gt.f32: 1e-5, gt.f64: 1e-13}


def leaf(shape, dtype, device, layout="contiguous", seed=0):
    """`projected` is the layout of (batch, length, heads, width), transposed."""
    if layout == "projected":
        layout = permute(row_major((shape[0], shape[2], shape[1], shape[3])), (0, 2, 1, 3))
    return place(random_array(shape, dtype, seed), device, layout).requires_grad_()


def changed(x, change):
    values = fetch(x).astype(np.float64)
    change(values)
    return place(values.astype(x.dtype._numpy), x.device).requires_grad_()


def to_torch(x):
    if x.dtype is gt.bool:
        return torch.tensor(fetch(x))
    return torch.tensor(fetch(x).astype(np.float64), requires_grad=x.requires_grad)


def assert_near(actual, expected, dtype):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    expected = expected.detach().numpy()
    tolerance = TOLERANCES[dtype] * max(np.abs(expected).max(initial=0), 1)
    np.testing.assert_allclose(fetch(actual).astype(np.float64), expected, 0, tolerance, False)


def check(op, reference, *inputs, grad_layout="contiguous"):
    twins = [to_torch(x) for x in inputs]
    out, expected = op(*inputs), reference(*twins)
    assert_near(out, expected, inputs[0].dtype)
    grad = leaf(out.shape, out.dtype, out.device, grad_layout, seed=9).detach()
    grads = out.backward(grad)
    expected.backward(to_torch(grad))
    for x, twin in zip(inputs, twins):
        if x.requires_grad:
            assert_near(grads[x], twin.grad, x.dtype)


def qkv(
    device,
    dtype,
    queries,
    keys,
    width=16,
    heads=(2, 1),
    batch=1,
    value_width=None,
    layout="projected",
):
    shapes = [
        (batch, heads[0], queries, width),
        (batch, heads[1], keys, width),
        (batch, heads[1], keys, value_width or width),
    ]
    return [leaf(shape, dtype, device, layout, seed) for seed, shape in enumerate(shapes)]


def check_attention(
    q, k, v, mask=None, *, offset=None, p=0.0, scale=None, grad_layout="projected", **extras
):
    """It is causal if there is an offset. `extras` are window, softcap and document_starts."""

    def op(q, k, v, mask=None):
        options = {} if offset is None else {"is_causal": True, "query_offset": offset}
        options |= extras
        return scaled_dot_product_attention(
            q, k, v, mask, p, scale=scale, enable_gqa=True, generator=gt.Generator(5), **options
        )

    def reference(q, k, v, mask=None):
        bias = torch.zeros(*q.shape[:3], k.shape[2], dtype=q.dtype)
        if mask is not None:
            bias = bias.masked_fill(~mask, -np.inf) if mask.dtype is torch.bool else bias + mask
        if offset is not None:
            diagonal = min(int(offset), k.shape[2])
            bias = bias.masked_fill(~torch.ones_like(bias).tril(diagonal).bool(), -np.inf)
        if window := extras.get("window"):
            diagonal = max(min(int(offset) - window, k.shape[2]), -q.shape[2])
            bias = bias.masked_fill(torch.ones_like(bias).tril(diagonal).bool(), -np.inf)
        if (starts := extras.get("document_starts")) is not None:
            firsts = torch.tensor(fetch(starts).astype(np.int64))[:, None, :, None]
            bias = bias.masked_fill(torch.arange(k.shape[2]) < firsts, -np.inf)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        if cap := extras.get("softcap"):
            scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
            q, bias = q * 0, bias + cap * torch.tanh(scores / cap)
        sdpa = torch.nn.functional.scaled_dot_product_attention
        identity = torch.eye(k.shape[2], dtype=q.dtype).expand(*k.shape[:3], -1)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            weights = sdpa(q, k, identity, bias, scale=scale)
        *rows, keys = weights.shape
        ones = gt.ones((*rows, keys + -keys % 16), dtype=gt.f64, device="cpu")
        return weights * to_torch(dropout(ones, p, generator=gt.Generator(5)))[..., :keys] @ v

    check(op, reference, q, k, v, *([] if mask is None else [mask]), grad_layout=grad_layout)
