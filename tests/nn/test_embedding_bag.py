import pytest

import gputensor as gt
from gputensor import nn
from tests.nn.twins import assert_same_call, normal, twins

IDS = [[1, 0, 4], [2, 2, 2], [4, 3, 2]]


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_rows_as_bags(mode, padding_idx):
    layers = twins("EmbeddingBag", 5, 3, mode=mode, padding_idx=padding_idx, dtype=gt.f64)
    assert_same_call(*layers, gt.tensor(IDS), None, normal(3, 3) if mode == "sum" else None)


@pytest.mark.parametrize(("mode", "last"), [("sum", False), ("mean", True)])
def test_offsets(device, mode, last):
    options = {"mode": mode, "include_last_offset": last, "padding_idx": 2}
    layers = twins("EmbeddingBag", 5, 3, dtype=gt.f64, **options)
    weights = normal(9) if mode == "sum" else None
    assert_same_call(*layers, gt.tensor(IDS).flatten(), gt.tensor([0, 2, 2, 7, 9]), weights)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 10], [-1]])
def test_bad_offsets(offsets):
    with pytest.raises(gt.IndexRangeError, match="offsets must begin at 0"):
        nn.EmbeddingBag(5, 3)(gt.tensor(IDS).flatten(), gt.tensor(offsets))
