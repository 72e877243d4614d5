"""An op remembers what it worked out. A later call must not be taken for an earlier one."""

import copy
import gc
import math
import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.ops.pointwise.elementwise import apply
from gputensor.ops.pointwise.expression import pick

VALUES = np.arange(1.0, 13.0, dtype=np.float32).reshape(3, 4) / 8


def test_the_two_zeros_stay_apart_as_scalars(device):
    x = gt.ones(2)
    signs = [math.copysign(1, (x * zero)[0].item()) for zero in (0.0, -0.0, 0, False, -0.0)]
    assert signs == [1, -1, 1, 1, -1]


def test_the_two_zeros_stay_apart_as_constants():
    def zero_of_its_sign(x):
        return pick(x < 0, -0.0, 0.0)

    zeros = apply(zero_of_its_sign, gt.tensor([-1.0, 1.0])).numpy()
    assert np.signbit(zeros).tolist() == [True, False]


@pytest.mark.parametrize("like_one", [1.0, True, np.float32(1)], ids=repr)
@pytest.mark.parametrize(
    "op",
    [
        lambda x, one: x.sum(one),
        lambda x, one: x.sum((0, one)),
        lambda x, one: x.softmax(one),
        lambda x, one: x.reshape(one, 12),
        lambda x, one: x.transpose(0, one),
        lambda x, one: x.permute(one, 0),
        lambda x, one: x.broadcast_as((one, 3, 4)),
        lambda x, one: x[one:],
        lambda x, one: x[0, ::one],
    ],
)
def test_what_only_equals_an_int_is_refused_after_that_int(op, like_one):
    x = gt.tensor(VALUES)
    op(x, 1)
    with pytest.raises(gt.KindError, match="must be an int"):
        op(x, like_one)


def test_an_index_is_not_taken_for_one_that_equals_it():
    x = gt.tensor(VALUES)
    for key in (1, True, (slice(0, 2, 1),), ((0, 2, 1),), slice(None, None, -1), (..., None, 1)):
        np.testing.assert_array_equal(x[key].numpy(), VALUES[key], strict=True)
    with pytest.raises(gt.KindError):
        x[1.0]


def test_a_warm_op_still_checks_its_operands():
    x, ints = gt.ones(2), gt.ones(2, dtype=gt.i8)
    assert ((x + x).tolist(), x.add(x).tolist(), (ints + 1).tolist()) == ([2, 2],) * 3
    for error, op in [
        (gt.DeviceError, lambda: x + gt.ones(2, device="emulated")),
        (gt.DeviceError, lambda: x.add_(gt.ones(2, device="emulated"))),
        (gt.DTypeError, lambda: x.add(gt.ones(2, dtype=gt.f64))),
        (gt.MetaTensorError, lambda: x.add_(gt.phantom(2))),
        (gt.KindError, lambda: ints + 1.0),
        (OverflowError, lambda: ints + 128),
    ]:
        with pytest.raises(error):
            op()
    assert (x + gt.phantom(2)).is_meta
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    "writes",
    [
        lambda x, y: x.add_(y),
        lambda x, y: operator.imul(x, y[0]),
        lambda x, y: x.mul_(x).div_(y),
        lambda x, y: operator.iadd(x.mul_(y), x[1] * 1.0).sin_(),
        lambda x, y: x[1].mul_(y[0]),
        lambda x, y: x.sub_(y).clamp_(-0.5, 0.5),
    ],
)
def test_gradients_follow_writes_whichever_operands_want_them(writes):
    def gradients(tensor, gradient, wanted):
        leaves = [tensor(v, requires_grad=w) for v, w in zip((VALUES, VALUES[::-1] + 0), wanted)]
        x = leaves[0] * 1.0
        if tensor is torch.tensor:  # which refuses x.mul_(x)
            x = x.as_subclass(_CopiesOperands)
        writes(x, leaves[1])
        return gradient((x * x).sum(), [leaf for leaf in leaves if leaf.requires_grad])

    def ours(loss, leaves):
        store = loss.backward()
        return [store[leaf].numpy() for leaf in leaves]

    for wanted in [(True, False), (False, True), (True, True)]:
        expected = gradients(torch.tensor, torch.autograd.grad, wanted)
        for got, want in zip(gradients(gt.tensor, ours, wanted), expected, strict=True):
            np.testing.assert_allclose(got, want.numpy(), rtol=1e-4, atol=1e-5)


class _CopiesOperands(torch.Tensor):
    def mul_(self, other):
        return super().mul_(other.clone())


def test_a_result_that_a_write_keeps_outlasts_the_next_write():
    leaf = gt.tensor(VALUES, requires_grad=True)
    grads = (leaf * 1.0).exp_().add_scalar_(1.0).sum().backward()
    np.testing.assert_allclose(grads[leaf].numpy(), np.exp(VALUES), rtol=1e-6)


def test_a_view_is_out_of_date_after_a_recorded_write_to_its_base():
    x = gt.tensor(VALUES, requires_grad=True) * 1.0
    row = x[0]
    x += 1.0
    with pytest.raises(gt.AutogradError, match="out of date"):
        row.sum()


def test_ops_neither_follow_nor_change_numpys_error_state():
    with np.errstate(all="raise"):
        assert (gt.ones(1) / 0.0).item() == (gt.ones(1) * 1e300).item() == math.inf
        assert set(np.geterr().values()) == {"raise"}


def test_threads_share_the_caches_and_the_count_of_bytes():
    def train(size):
        leaf = gt.ones(size, requires_grad=True, device="cpu")
        return {(leaf * float(size)).sum().backward()[leaf][0].item() for _ in range(100)}

    gc.collect()
    before = gt.memory_stats().allocated_bytes
    sizes = [1, 2, 2, 1000, 1000]
    with ThreadPoolExecutor(len(sizes)) as pool:
        assert list(pool.map(train, sizes)) == [{size} for size in sizes]
    assert gt.memory_stats().allocated_bytes == before


def test_a_tensor_in_a_cycle_is_counted_until_it_is_collected():
    gc.collect()
    before = gt.memory_stats().allocated_bytes
    cycle = [gt.ones(100), gt.phantom(7)]
    cycle.append(cycle)
    assert gt.memory_stats().allocated_bytes == before + 400
    del cycle
    gc.collect()
    assert gt.memory_stats().allocated_bytes == before


def test_copies_of_a_storage_leave_the_count_alone():
    x = gt.ones(100)
    gc.collect()
    before = gt.memory_stats().allocated_bytes
    assert [clone(x.storage()).nbytes for clone in (copy.copy, copy.deepcopy)] == [400, 400]
    assert gt.memory_stats().allocated_bytes == before


def test_warm_ops_and_their_graph_make_no_cycles():
    def step():
        leaf = gt.tensor(VALUES, requires_grad=True)
        x = (leaf @ leaf.T).softmax(0)[1:].reshape(-1) * 2.0
        x.mul_(x).max().backward()

    step()
    gc.collect()
    step()
    assert gc.collect() == 0
