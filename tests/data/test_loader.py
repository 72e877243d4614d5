import threading
from collections import namedtuple

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.data import DataLoader

Pair = namedtuple("Pair", "left right")


class Computed:
    def __init__(self, length, example):
        self.length, self.example = length, example

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.example(index)


def epoch(loader):
    return [batch.tolist() for batch in loader]


def described(batch):
    if isinstance(batch, dict):
        return {key: described(value) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return list(map(described, batch))
    return batch if isinstance(batch, str) else (batch.numpy().dtype, batch.tolist())


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_are_pytorchs(device, drop_last, prefetch):
    def example(i):
        pair = Pair(np.full((2, 2), i, np.uint8), np.float64(i / 3))
        return {"pair": pair, "more": [i, i % 2 == 0], "name": f"row {i}"}

    dataset = Computed(7, example)
    ours = DataLoader(dataset, 3, drop_last=drop_last, prefetch=prefetch, device=device)
    theirs = torch.utils.data.DataLoader(dataset, 3, drop_last=drop_last)
    assert len(ours) == len(theirs)
    assert described(list(ours)) == described(list(theirs))
    assert ours.batch(1)["pair"].left.device == gt.Device(device)


def test_floats_tensors_and_a_collate_fn(device):
    floats, tensors = DataLoader([(0.5, gt.ones(2))] * 2, 2, device=device).batch(1)
    assert (floats.dtype, tensors.shape, tensors.device) == (gt.f32, (2, 2), gt.Device(device))
    assert epoch(DataLoader([[1], [2, 3]], 2, collate_fn=np.concatenate)) == [[1, 2, 3]]


def test_each_epoch_has_every_example_once_in_an_order_that_the_seed_decides():
    loader = DataLoader(range(50), 8, shuffle=True)
    first, second = epoch(loader), epoch(loader)
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(50))
    assert second != first == epoch(DataLoader(range(50), 8, shuffle=True, prefetch=0))
    assert first != epoch(DataLoader(range(50), 8, shuffle=True, seed=1))
    assert [loader.batch(step).tolist() for step in (9, 2)] == [second[1], first[1]]


def test_a_peek_takes_nothing_from_the_next_loop():
    loader = DataLoader(range(4), 2)
    next(iter(loader))
    assert epoch(loader) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("taken", [1, 3])
def test_a_saved_loader_goes_on_where_it_was(tmp_path, taken):
    whole, stopped, resumed = (DataLoader(range(9), 3, shuffle=True) for _ in range(3))
    for _ in zip(range(taken), stopped):
        gt.save(tmp_path / "state.safetensors", stopped.state_dict())
    resumed.load_state_dict(gt.load(tmp_path / "state.safetensors"))
    expected = epoch(whole) + epoch(whole)
    assert epoch(resumed) == (expected[1:3] if taken == 1 else expected[3:])
    with pytest.raises(gt.FormatError, match="batch_size was 3, and is now 4"):
        DataLoader(range(9), 4, shuffle=True).load_state_dict(stopped.state_dict())


def test_later_batches_are_read_before_they_are_asked_for():
    read = [threading.Event() for _ in range(9)]
    loader = DataLoader(Computed(9, lambda i: read[i].set() or i), prefetch=2)
    loader.batch(1)
    assert read[2].wait(60) and not read[3].is_set()


def test_a_datasets_error_comes_with_its_own_batch():
    loader = DataLoader(Computed(3, lambda i: 1 // (1 - i)))
    assert loader.batch(1).tolist() == [1]
    with pytest.raises(ZeroDivisionError):
        loader.batch(2)


def test_the_reading_thread_takes_no_random_numbers_from_the_training_step():
    dataset = Computed(4, lambda _: gt.rand((2,)))
    with pytest.raises(gt.KindError, match="pass prefetch=0"):
        DataLoader(dataset).batch(1)
    assert DataLoader(dataset, prefetch=0).batch(1).shape == (1, 2)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (iter([1]), {}, "needs a dataset with len"),
        ([], {}, "0 examples make no batch"),
        ([1], {"drop_last": True}, "1 examples make no batch of 2"),
        ([np.ones(1), np.ones(2)], {}, r"shapes \(1,\) and \(2,\)"),
        ([[1], [1, 2]], {}, "lengths 1 and 2"),
        ([{"a": 1}, {"a": 1, "b": 1}], {}, "keys"),
        ([None, None], {}, "cannot stack"),
    ],
)
def test_bad_datasets_are_refused(dataset, options, message):
    with pytest.raises(gt.Error, match=message):
        DataLoader(dataset, 2, **options).batch(1)


def test_an_int_beyond_i64_is_not_rounded():
    with pytest.raises(OverflowError, match="does not fit in i64"):
        gt.data.default_collate([2**63 + 1, 12345678901])
