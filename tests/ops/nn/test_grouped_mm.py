"""`F.grouped_mm` against a loop over its groups in float64, and against PyTorch's."""

import itertools
import mmap

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.backends.cuda.emulator.runtime import interpret
from gputensor.backends.cuda.planners import experts as planner
from gputensor.backends.cuda.planners.matmul_choice import configs
from gputensor.core import primitives as prims
from gputensor.core.layout import Layout
from gputensor.nn import functional as F
from tests.backends.cuda.planners.harness import (
    LAYOUTS,
    assert_close,
    fetch,
    place,
    plan_for,
    random_array,
    signature,
)
from tests.compile_check import check_compiles

FORMS = "rows", "inner", "columns"


def shapes(form, groups, cut, one, other):
    return {
        "rows": ((cut, one), (groups, one, other)),
        "inner": ((one, cut), (cut, other)),
        "columns": ((groups, other, one), (one, cut)),
    }[form]


def by_loop(a, b, ends):
    parts = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    if a.ndim == b.ndim:
        return torch.stack([a[:, part] @ b[part] for part in parts])
    if a.ndim == 3:
        return by_loop(b.T, a.mT, ends).T
    rest = a.new_zeros(len(a) - ends[-1], b.shape[2])
    return torch.cat([*(a[part] @ matrix for part, matrix in zip(parts, b)), rest])


def check(device, form, ends, cut, one=24, other=16, dtype=gt.f32, layout="contiguous"):
    """The result and both gradients."""
    sizes = shapes(form, len(ends), cut, one, other)
    a, b = (place(random_array(s, dtype, seed), device, layout) for seed, s in enumerate(sizes))
    twins = [torch.tensor(fetch(x).astype(np.float64), requires_grad=True) for x in (a, b)]
    expected = by_loop(*twins, ends)
    seed = place(random_array(tuple(expected.shape), dtype, 2), device, layout)
    wanted = torch.autograd.grad(expected, twins, torch.tensor(fetch(seed).astype(np.float64)))
    offs = place(np.array(ends, np.int32), device, "stepped")
    out = F.grouped_mm(a.requires_grad_(), b.requires_grad_(), offs=offs)
    grads = out.backward(seed)
    for got, reference in zip((out, grads[a], grads[b]), (expected.detach(), *wanted)):
        assert_close(fetch(got), reference.numpy(), dtype, scale=4)


@pytest.mark.parametrize("dtype", [gt.bf16, gt.f16, gt.f32, gt.f64], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_and_dtype(device, form, dtype):
    check(device, form, [0, 17, 17, 83, 84], 90, 40, 24, dtype)
    check(device, form, [5, 21], 21, 19, 35, dtype)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("form", FORMS[:2])
def test_any_layout(device, form, layout):
    check(device, form, [3, 3, 24], 24, dtype=gt.bf16, layout=layout)


@pytest.mark.parametrize(
    "ends", [[70, 70, 70], [0, 0, 70], [0, 0, 0], [1, 2, 3], [64], [70]], ids=str
)
def test_extreme_groupings(device, ends):
    check(device, "rows", ends, 70)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 8, 1), (9, 1, 8)], ids=str)
def test_dims_of_size_one(device, sizes):
    check(device, "rows", [0, 1], *sizes)


@pytest.mark.parametrize("place_in_table", range(4))
def test_every_block_size(kernel_device, monkeypatch, place_in_table):
    """Each group has one row more than whole tiles, which takes the whole grid."""
    config = configs(kernel_device._backend.runtime.gpu, gt.bf16, False, True, True)[place_in_table]
    monkeypatch.setattr(planner, "configs", lambda *_: [config])
    kernel_device._backend.forget_plans()
    ends = [config.m + 1, config.m + 2]
    check(kernel_device, "rows", ends, config.m + 3, config.k + 8, config.n + 8, gt.bf16)
    kernel_device._backend.forget_plans()


@pytest.mark.parametrize("groups", [255, 256, 600])
def test_more_groups_than_one_search_covers(device, groups):
    sizes = np.zeros(groups, int)
    sizes[[0, 254, groups // 2, -1]] = 2, 1, 70, 3
    a, b = random_array((80, 4), gt.f64), random_array((groups, 4, 2), gt.f64, 1)
    ends = np.cumsum(sizes).tolist()
    out = F.grouped_mm(gt.tensor(a), gt.tensor(b), offs=gt.tensor(ends))
    assert_close(out.numpy(), by_loop(torch.tensor(a), torch.tensor(b), ends).numpy(), gt.f64)


@pytest.mark.parametrize("form", [*FORMS, "stacks"])
def test_the_meaning_is_pytorchs(form):
    sizes = ((3, 8, 16), (3, 16, 8)) if form == "stacks" else shapes(form, 3, 24, 16, 8)
    a, b = (random_array(shape, gt.f32, seed) for seed, shape in enumerate(sizes))
    ends = None if form == "stacks" else np.array([8, 8, 24], np.int32)
    ours, theirs = (
        function(lib.tensor(a), lib.tensor(b), offs=None if ends is None else lib.tensor(ends))
        for lib, function in ((gt, F.grouped_mm), (torch, torch.nn.functional.grouped_mm))
    )
    assert_close(ours.numpy(), theirs.numpy(), gt.f32)


def test_nan_stays_in_its_group_and_is_ignored_past_the_last(device):
    x, w = np.ones((6, 4), np.float32), np.ones((3, 4, 4), np.float32)
    x[4:] = w[1] = np.nan
    x, w = gt.tensor(x).requires_grad_(), gt.tensor(w).requires_grad_()
    out = F.grouped_mm(x, w, offs=gt.tensor([1, 1, 4]))
    grads = out.backward(x.detach())
    assert out[:, 0].tolist() == grads[x][:, 0].tolist() == [4, 4, 4, 4, 0, 0]
    assert grads[w][:, 0, 0].tolist() == [1, 0, 3]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", [(2, 0, 3, 4), (2, 5, 0, 4), (2, 5, 3, 0), (0, 5, 3, 4)], ids=str)
def test_empty_operands_give_zeros(device, form, sizes):
    a, b = (gt.ones(shape, requires_grad=True) for shape in shapes(form, *sizes))
    out = F.grouped_mm(a, b, offs=gt.full((sizes[0],), sizes[1]))
    grads = out.sum().backward()
    assert (grads[a].shape, grads[b].shape) == (a.shape, b.shape)
    assert not any(x.detach().numpy().any() for x in (out, grads[a], grads[b]))


@pytest.mark.parametrize("form", FORMS)
def test_second_derivatives(form):
    a, b = (gt.tensor(random_array(shape, gt.f64)) for shape in shapes(form, 3, 5, 2, 3))

    def loss(a, b):
        return F.grouped_mm(a, b, offs=gt.tensor([2, 2, 4])).sin().sum()

    assert gt.gradcheck(gt.grad(loss, 0), a, b) and gt.gradcheck(gt.grad(loss, 1), a, b)


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize(
    ("ends", "named"),
    [
        ([2, 4, 7], 7),
        ([4, 2, 6], 2),
        ([-1, 2, 6], -1),
        ([2, 2**32 + 4, 6], 2**32 + 4),
        ([0, 0, -(2**63)], -(2**63)),
        ([0, 0, 2**63 - 1], 2**63 - 1),
    ],
)
def test_a_bad_offset_is_named(device, form, ends, named):
    a, b = map(gt.ones, shapes(form, 3, 6, 4, 4))
    # On a GPU any bad one may be the first to be reported.
    numbers = f"({named}|6)" if ends[1] > 6 else named
    with pytest.raises(gt.IndexRangeError, match=f"grouped_mm: offset {numbers} .* 0 to 6"):
        F.grouped_mm(a, b, offs=gt.tensor(ends)).numpy()
    assert F.grouped_mm(a, b, offs=gt.tensor([2, 4, 6])).sum().item() == 96


@pytest.mark.parametrize(
    ("left", "right", "settings", "error", "message"),
    [
        ((6, 4), (2, 4, 3), {"offs": None}, gt.ArgumentError, "need offs"),
        ((2, 6, 4), (2, 4, 3), {}, gt.ArgumentError, "take no offs"),
        ((1, 6, 4), (2, 4, 3), {"offs": None}, gt.ShapeError, "number of groups"),
        ((6, 4), (2, 3, 4), {}, gt.ShapeError, r"not \(6, 4\) and \(2, 3, 4\)"),
        ((4,), (2, 4, 3), {}, gt.ShapeError, "needs shapes"),
        ((6, 4), (3, 4, 3), {}, gt.ShapeError, "one end for each group"),
        ((6, 4), (2, 4, 3), {"offs": [3, 6]}, gt.KindError, "offs"),
        ((6, 4), (2, 4, 3), {"bias": 1.0}, gt.ArgumentError, "bias"),
        ((6, 4), (2, 4, 3), {"out_dtype": gt.f64}, gt.DTypeError, "out_dtype"),
    ],
)
def test_bad_arguments(left, right, settings, error, message):
    with pytest.raises(error, match=message):
        F.grouped_mm(gt.ones(left), gt.ones(right), **{"offs": gt.tensor([3, 6])} | settings)


def spread(values, strides):
    """The values at these strides, in memory whose other pages are never touched."""
    count = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides))
    memory = mmap.mmap(-1, 2 * count, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    view = np.ndarray(values.shape, np.float16, memory, 0, [2 * stride for stride in strides])
    view[...] = values
    return view


def run_far_apart(primitive, a, b, ends, out):
    arrays = a, b, ends, out, np.zeros(3, np.int64)
    signatures = [
        signature(x.shape, dtype, Layout(x.shape, tuple(s // x.itemsize for s in x.strides), 0))
        for x, dtype in zip(arrays, (gt.f16, gt.f16, gt.i64, gt.f16))
    ]
    (launch,) = plan_for("h100", primitive, *signatures).launches
    interpret(launch, [x.ctypes.data for x in arrays], ())
    check_compiles([launch], "h100")
    assert not arrays[-1].any()
    return out


@pytest.mark.parametrize("row_stride", [8, 2**30])
def test_elements_past_2_to_the_31(row_stride):
    rng, exact = np.random.default_rng(0), prims.Matmul(False)
    x, w, ends = rng.integers(-3, 4, (4, 8)), rng.integers(-3, 4, (3, 8, 8)), np.array([1, 3, 4])
    rows, stack = spread(x, (row_stride, 1)), spread(w, (2**30 + 8, 8, 1))
    x, w = torch.tensor(x), torch.tensor(w)
    out = run_far_apart(prims.RaggedMatmul("", exact), rows, stack, ends, np.zeros((4, 8), "f2"))
    np.testing.assert_array_equal(out, by_loop(x, w, ends))
    out = np.zeros((3, 8, 8), "f2")
    run_far_apart(prims.RaggedInnerMatmul("", exact), rows.T, rows, ends, out)
    np.testing.assert_array_equal(out, by_loop(x.T, x, ends))
