"""Cases that lie exactly where one tile, lane or split hands over to the next."""

import numpy as np
import pytest
import torch
import torch.nn.functional as T

import gputensor as gt
from gputensor.nn import functional as F
from tests.backends.cuda.planners.harness import argument, fetch, place, shrunk
from tests.compile_check import collecting_launches
from tests.ops.nn.against_torch import compare, in_torch, random_leaf


@pytest.mark.parametrize("extreme", [1, np.nan])
def test_the_first_of_a_tie_may_come_late_in_its_lane(kernel_device, extreme):
    x = np.full((63, 100), extreme, np.float32)
    x[0, :70] = 0
    assert place(x, kernel_device, "transposed").argmax().item() == 70


@pytest.mark.parametrize("classes", [12288, 16385], ids=["aligned", "odd"])
def test_labels_at_either_end_of_a_tile(kernel_device, classes):
    """Each element is held to its own size, since most of a wide row's gradient is tiny."""
    x = random_leaf((8, classes), gt.f32, shrunk(kernel_device))
    skipped = -np.arange(8) * classes % 4  # where each row first meets 16 bytes
    labels = place(skipped + np.repeat([4095, 4096], 4), x.device)
    grad = F.cross_entropy(x, labels, reduction="sum").backward()[x]
    expected = in_torch(x.detach()).softmax(1) - T.one_hot(in_torch(labels), classes)
    np.testing.assert_allclose(fetch(grad), expected, 1e-5)


@pytest.mark.parametrize("splits", [5, 33])
def test_one_split_more_than_a_finishing_tile_holds(kernel_device, splits):
    shapes = (8 * splits, 256), (256,), (256,)
    inputs = [random_leaf(each, gt.f32, kernel_device, seed=n) for n, each in enumerate(shapes)]

    def normalizing(module):
        return lambda x, *affine: module.layer_norm(x, (256,), *affine)

    with collecting_launches("h100") as launches:
        compare(normalizing(F), normalizing(T), *inputs)
    finishing = [each for each in launches if each.kernel.__name__ == "finish_splits"]
    assert [argument(each, "splits").value for each in finishing] == [splits]


def test_more_splits_of_a_channel_than_are_joined_at_once(kernel_device, monkeypatch):
    monkeypatch.setattr("gputensor.backends.cuda.planners.norms._JOINED_SPLITS", 2)
    values = np.linspace(-3, 9, 2 * 41003, dtype=np.float32).reshape(1, 2, -1) ** 2
    mean, variance = gt.zeros(2), gt.ones(2)
    with collecting_launches("h100") as launches:
        F.batch_norm(place(values, kernel_device), mean, variance, training=True, momentum=1.0)
    joining = [each for each in launches if each.kernel.__name__ == "join_moments"]
    assert [argument(each, "splits").value for each in joining] == [5]
    expected = torch.var_mean(torch.tensor(values).double(), (0, 2))
    np.testing.assert_allclose([fetch(variance), fetch(mean)], np.array(expected), 1e-5)
