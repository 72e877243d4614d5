import gc
import weakref

import numpy as np
import pytest

import gputensor as gt
from gputensor.core.tensor import Storage
from tests.backends.cuda.recording import recording

VALUES = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)


def runner(how, prepared, places, scratch):
    if how == "capture":
        return prepared.capture(places, scratch)
    return lambda: prepared.run(places, scratch)


@pytest.mark.parametrize("how", ["run", "capture"])
def test_calls_compute_on_new_values_with_offsets_scalars_and_scratch(kernel_device, how):
    x, rows, total = gt.tensor(VALUES[0]), gt.tensor([2, 0, 2, 2, 1]), gt.zeros((3, 7))
    with recording() as recorded:
        total[...] = total.index_add(rows, x[1:, 1:] * 3.0, 0)
    prepared, places, scratch = recorded.prepare()
    assert max(prepared.scratch_bytes) > 0
    x[...], total[...] = gt.tensor(VALUES[1]), 0.0
    run = runner(how, prepared, places, scratch)
    assert not total.numpy().any()
    run()
    run()
    expected = np.zeros((3, 7))
    np.add.at(expected, [2, 0, 2, 2, 1], 6 * VALUES[1, 1:, 1:])
    np.testing.assert_allclose(total.numpy(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("how", ["run", "capture"])
def test_a_bad_index_is_raised_by_the_next_read(kernel_device, how):
    x, rows = gt.tensor(VALUES[0]), gt.tensor([1, 2])
    with recording() as recorded:
        picked = x[rows]
    prepared, places, scratch = recorded.prepare()
    run = runner(how, prepared, places, scratch)
    rows += 5
    gt.synchronize()
    run()
    with pytest.raises(gt.IndexRangeError):
        picked.numpy()


def test_a_capture_keeps_no_storage_alive(kernel_device):
    x = gt.ones(4)
    with recording() as recorded:
        x += 1.0
    prepared, _, scratch = recorded.prepare()
    storage = Storage(kernel_device, 64)
    replay, watch = prepared.capture([(storage, 16)], scratch), weakref.ref(storage)
    del storage
    gc.collect()
    assert watch() is None
    assert callable(replay)


def test_summaries_count_each_launch(kernel_device):
    a, b = gt.ones((6, 8)), gt.ones((8, 4))
    with recording() as recorded:
        product = a @ b
        product * product
    [matmul], [square] = recorded.prepare()[0].summaries()
    assert (matmul.bytes_moved, matmul.flops) == (4 * (48 + 32 + 24), 2 * 6 * 8 * 4)
    assert (square.bytes_moved, square.flops) == (4 * (24 + 24), 0)
    assert f"def {square.name}(" in square.source
