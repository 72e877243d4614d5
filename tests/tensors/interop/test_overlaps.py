"""Tensors that reach the same memory by different ways behave as views of one tensor do."""

from itertools import combinations

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.tensors.interop import foreign

SIZE = 300  # large enough that the CPU works through it in blocks

WAYS = {
    "numpy": lambda a, view: gt.asarray(view(a), copy=False),
    "torch": lambda a, view: gt.asarray(view(torch.from_numpy(a)), copy=False),
    "ours": lambda a, view: view(gt.asarray(a, copy=False)),
    "back again": lambda a, view: gt.from_dlpack(view(torch.from_dlpack(gt.asarray(a)))),
}
MAKERS = {
    "numpy's": lambda values: values.copy(),
    "ours": lambda values: np.from_dlpack(gt.tensor(values)),
}


@pytest.mark.parametrize("compile", [lambda f: f, gt.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_write_sees_the_values_from_before(make, way, compile):
    @compile
    def f(target, source):
        target += source
        return source * 2

    expected = np.random.default_rng(0).normal(size=(SIZE, SIZE))
    array = make(expected)
    target, source = gt.asarray(array[1:, 1:]), way(array, lambda a: a.T[:-1, :-1])
    assert target.storage() is source.storage()
    for _ in range(4):
        result = f(target, source)
        expected[1:, 1:] += expected.T[:-1, :-1]
        assert np.array_equal(array, expected)
        assert np.array_equal(result.numpy(), expected.T[:-1, :-1] * 2)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_backward_notices_a_write_through_the_other_tensor(way):
    array, w = np.ones(4), gt.ones(4, dtype=gt.f64, requires_grad=True)
    y = w * gt.asarray(array)
    way(array, lambda a: a[2:]).zero_()
    with pytest.raises(gt.AutogradError, match="written in place"):
        y.backward()


def test_what_no_storage_can_serve_is_copied():
    data = bytearray(np.arange(8.0).tobytes())
    first = gt.asarray(np.frombuffer(data, count=5))
    for array in (np.frombuffer(data, offset=24), np.frombuffer(data, np.int64, count=2)):
        assert gt.asarray(array).tolist() == array.tolist()
        with pytest.raises(ValueError, match="overlaps it in part, or in another dtype"):
            gt.asarray(array, copy=False)
    neighbour = gt.asarray(np.frombuffer(data, np.int32, offset=40), copy=False)
    del first, neighbour
    assert gt.asarray(np.frombuffer(data, offset=24), copy=False).tolist() == [3, 4, 5, 6, 7]


def test_random_writes_among_tensors_that_come_and_go():
    rng = np.random.default_rng(0)
    data, expected, held = bytearray(8 * 64), np.zeros(64), []
    for step in range(500):
        start, count = rng.integers(56), rng.integers(1, 9)
        try:
            held.append(
                (start, gt.asarray(np.frombuffer(data, "f8", count, 8 * start), copy=False))
            )
        except ValueError:
            held.pop(rng.integers(len(held)))
        held = held[-12:]
        for (a, x), (b, y) in combinations(held, 2):
            if a < b + len(y) and b < a + len(x):
                assert x.storage() is y.storage()
        for place, x in held[-1:]:
            x += step
            expected[place : place + len(x)] += step
        x = y = None
    assert np.array_equal(np.frombuffer(data), expected)


def test_the_registry_forgets_the_dead():
    arrays = [np.ones(2) for _ in range(2000)]
    for array in arrays:
        gt.asarray(array)
    assert len(foreign._claims[gt.Device("cpu")]) < 200


def test_a_broadcast_array_cannot_be_written():
    with pytest.raises(gt.ShapeError, match="broadcast"):
        gt.asarray(torch.ones(3).expand(2, 3)).add_scalar_(1)


def test_a_checkpoint_notices_an_array_that_changed():
    array, w = np.ones(2), gt.ones(2, dtype=gt.f64, requires_grad=True)
    same, changed = (gt.checkpoint(lambda x: x * gt.asarray(array), w) for _ in range(2))
    assert same.backward()[w].tolist() == [1, 1]
    array *= 2
    with pytest.raises(gt.AutogradError):
        changed.backward()


def test_an_op_written_in_another_library():
    def forward(x):
        return gt.asarray(torch.from_dlpack(x).sinh()), (x,)

    def backward(grad, x):
        return gt.asarray(np.from_dlpack(grad) * np.cosh(np.from_dlpack(x)))

    op, x = gt.custom_op(forward, backward), gt.tensor([0.5, -1.0], dtype=gt.f64)
    assert gt.gradcheck(op, x) and gt.gradcheck(lambda x: gt.checkpoint(op, x * 2), x)
