"""A call must be one that the model was exported for."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import gputensor as gt
from tests.torch_import.comparing import Of, assert_same_call, ours


class Scaled(nn.Module):
    def forward(self, x, extra=None, *, scale=1.0, **options):
        return {"sum": x * scale + extra["bias"][0], "rows": x.shape[0], "none": None}


@pytest.fixture(scope="module")
def imported():
    return gt.from_torch(
        Scaled(),
        (torch.ones(4, 3), {"bias": [torch.ones(4, 1)]}),
        {"scale": 2.0},
        dynamic_shapes={"x": {0: (rows := Dim("rows", max=8))}, "extra": {"bias": [{0: rows}]}},
        device="cpu",
    )


@pytest.mark.parametrize("rows", [1, 8])
def test_sizes_vary_and_keywords_stand_for_positions(imported, rows):
    x, extra = torch.randn(rows, 3), {"bias": [torch.randn(rows, 1)]}
    assert_same_call(imported, Scaled(), extra=extra, scale=2.0, x=x)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(9, 3)}, gt.ShapeError, "dim 0 of x .* from 1 to 8, and is 9"),
        ({"x": torch.ones(4, 1)}, gt.ShapeError, "dim 1 of x .* size 3, and is 1"),
        ({"x": torch.ones(1, 3)}, gt.ShapeError, "must be 1 to go with dim 0 of x, not 4"),
        ({"x": torch.ones(3)}, gt.ShapeError, "2 dims"),
        ({"x": torch.ones(4, 3).double()}, gt.DTypeError, "as f32, and is f64"),
        ({"x": 1.0}, gt.KindError, "must be a gputensor tensor"),
        ({"scale": 3.0}, gt.ArgumentError, "scale was exported as 2.0, and is 3.0"),
        ({"scale": 1.0}, gt.ArgumentError, "exported for a call with"),
        ({"extra": None}, gt.ArgumentError, r"extra\['bias'\]\[0\]"),
        ({"mask": torch.ones(1)}, gt.ArgumentError, "this one has .*mask"),
    ],
)
def test_other_calls_raise(imported, changes, error, message):
    call = {"x": torch.ones(4, 3), "extra": {"bias": [torch.ones(4, 1)]}, "scale": 2.0}
    with pytest.raises(error, match=message):
        imported(**ours(call | changes))


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if len(x.shape) and x.shape[0] % 3 == 0 else x - 1


def test_a_branch_on_a_size_is_guarded():
    imported = gt.from_torch(Branching(), (torch.ones(6),), dynamic_shapes=({0: Dim.AUTO},))
    assert_same_call(imported, Branching(), torch.ones(9))
    with pytest.raises(gt.ShapeError, match=r"only for sizes with Eq.* is 7 \(dim 0 of x\)"):
        imported(gt.ones(7))


def test_derived_sizes_and_a_least_size():
    model, n = (
        Of(lambda m, x: x[1:].view(-1, 2).sum(1) + torch.arange(x.shape[0] // 2)),
        Dim("n", min=2),
    )
    imported = gt.from_torch(model, (torch.ones(7),), dynamic_shapes={"args": ({0: 2 * n + 1},)})
    assert_same_call(imported, model, torch.randn(11))
    for size in 3, 8:
        with pytest.raises(gt.ShapeError, match="from 5 up in steps of 2"):
            imported(gt.ones(size))


def test_dynamic_shapes_must_name_arguments():
    with pytest.raises(gt.ArgumentError, match="dynamic_shapes"):
        gt.from_torch(nn.ReLU(), (torch.ones(2),), dynamic_shapes={"x": {0: Dim.AUTO}})
