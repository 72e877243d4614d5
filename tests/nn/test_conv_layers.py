import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn
from tests.nn.twins import assert_same, placed, twins

CASES = [
    ("Conv1d", (4, 6, 3, 2, 1, 2, 2), {}, (2, 4, 9)),
    ("Conv1d", (4, 3, 3), {"padding": "same", "bias": False}, (4, 9)),
    ("Conv2d", (4, 6, (3, 2), (1, 2), (2, 0), (2, 1), 2, False), {}, (2, 4, 7, 6)),
    ("Conv2d", (4, 3, 3), {"padding": "valid"}, (2, 4, 7, 6)),
    ("ConvTranspose2d", (4, 6, 3, (2, 3), 1, (1, 2), 2, True, (2, 1)), {}, (2, 4, 3, 4)),
]
each_case = pytest.mark.parametrize(("name", "args", "options", "shape"), CASES)


@each_case
@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_layers_match_pytorch(name, args, options, shape, layout):
    ours, theirs = twins(name, *args, **options)
    assert repr(ours) == repr(theirs)
    assert_same(ours, theirs, placed(np.random.default_rng(0).normal(size=shape), gt.f32, layout))


@pytest.mark.parametrize("name", ["Conv1d", "Conv2d", "ConvTranspose2d"])
def test_initial_values_have_pytorchs_range(name):
    gt.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (getattr(each, name)(16, 400, 3, groups=2) for each in (nn, torch.nn))
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert mine.abs().max_all().item() == pytest.approx(other.abs().max().item(), rel=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv2d(4, 6, 3, groups=4), "6 channels do not divide into 4"),
        (lambda: nn.Conv2d(4, 6, 0), "Conv2d: kernel_size"),
        (lambda: nn.Conv1d(4, 6, (3, 3)), "kernel_size must be one number"),
        (lambda: nn.Conv2d(4, 6, 3, 2, "same"), "needs stride 1"),
        (lambda: nn.Conv2d(4, 6, 3, padding_mode="mirror"), "padding_mode"),
        (lambda: nn.ConvTranspose2d(4, 6, 3, padding="same"), "padding"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(gt.Error, match=message):
        call()
