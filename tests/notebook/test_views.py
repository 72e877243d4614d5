"""The HTML views hold the right figures, and users' text stays text."""

from html.parser import HTMLParser

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn
from gputensor.core.dispatch import observing
from gputensor.tensors import display as summing
from gputensor.tensors.display import block_extremes, statistics

HOSTILE = '<script>alert("x")</script>&amp;'


class Page(HTMLParser):
    def __init__(self, viewed):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(viewed._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(dict(attributes).get("aria-label", tag))

    def handle_data(self, text):
        self.texts.append(text)

    def __contains__(self, text):
        return text in " ".join(self.texts)


@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16])
def test_statistics_match_numpy_piece_by_piece(device, dtype, monkeypatch):
    monkeypatch.setattr(summing, "_PIECE_ELEMENTS", 200)
    values = np.random.default_rng(0).normal(3, 2, (17, 23))
    values[0, 1], values[5, 5], values[16, 22], values[9, 0] = np.nan, np.inf, -np.inf, np.nan
    x = gt.tensor(values, dtype=dtype).T
    held = x.cast(gt.f64).numpy()
    finite = held[np.isfinite(held)]
    nans, infinities, spread = statistics(x)
    assert (nans, infinities, spread.low, spread.high) == (2, 2, finite.min(), finite.max())
    assert (spread.mean, spread.std) == pytest.approx((finite.mean(), finite.std()), rel=1e-12)
    assert spread.bins == np.histogram(finite, 32)[0].tolist()


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([-1.5e308, 1.5e308], gt.f64, (-1.5e308, 1.5e308, 0.0, 1.5e308)),
        ([0.0, 2.0**-1060], gt.f64, (0.0, 2.0**-1060, 2.0**-1061, 2.0**-1061)),
        ([1e9, 1e9 + 2], gt.f64, (1e9, 1e9 + 2, 1e9 + 1, 1.0)),
        ([7.0, 7.0], gt.f16, (7.0, 7.0, 7.0, 0.0)),
        ([2**62 + 1, 2**62 + 3], gt.i64, (2**62 + 1, 2**62 + 3, 2.0**62, 1.0)),
        ([-128, 127], gt.i8, (-128, 127, -0.5, 127.5)),
    ],
)
def test_extreme_values(values, dtype, expected):
    x = gt.tensor(values, dtype=dtype)
    assert statistics(x).spread[:4] == expected
    assert "min" in Page(x)


def test_a_few_different_ints_get_a_bar_each():
    values = np.random.default_rng(0).integers(-3, 20, 1000)
    assert statistics(gt.tensor(values)).spread.bins == np.bincount(values + 3).tolist()


def test_a_heat_map_keeps_outliers_and_nans(device):
    values = np.zeros((100, 131), np.float32)
    values[99, 130], values[4, 3], values[5, 4], values[50, 0] = -9, 2, -1, np.nan
    expected = np.zeros((25, 44))
    expected[24, 43], expected[1, 1], expected[12, 0] = -9, 2, np.nan
    np.testing.assert_array_equal(block_extremes(gt.tensor(values)), expected)


def test_a_broadcast_view_is_read_once_however_large_it_is():
    row = gt.tensor([1.0, 3.0, gt.inf])
    assert statistics(row.broadcast_as((7, 3))) == statistics(row.broadcast_as((7, 3)).copy())
    for matrix in (row.broadcast_as((100, 3)), row.broadcast_as((100, 3)).T):
        np.testing.assert_array_equal(block_extremes(matrix), block_extremes(matrix.copy()))
    assert f"1 3 2 1 0 {10**12:,}" in Page(row.broadcast_as((10**12, 3)))
    assert f"{2 * 10**12:,} {10**12:,}" in Page((row > 2).broadcast_as((10**12, 3)))


def test_values_that_differ_do_not_read_the_same():
    assert "1 1.00001" in Page(gt.tensor([1.0, 1.00001]))
    curve = gt.LossCurve()
    curve.add(2.3)
    curve.add(2.3004)
    assert "2.3 2.3001 2.3002 2.3003 2.3004" in Page(curve)


def test_a_tensor_without_values_has_no_view_and_spoils_no_curve():
    curve = gt.LossCurve()
    with gt.dry_run("h100"):
        counted = gt.ones((3, 3))
        for loss in (counted.sum(), gt.phantom((), device="cpu")):
            with pytest.raises(gt.MetaTensorError, match="no value to draw"):
                curve.add(loss)
    curve.add(1.0)
    assert counted._repr_html_() is None and curve.points() == [(1, 1.0)]


def test_little_leaves_the_device_and_little_memory_is_taken(monkeypatch):
    monkeypatch.setattr(summing, "_PIECE_ELEMENTS", 2**14)
    x, backend = gt.randn((4, 512, 512)), gt.Device("cpu")._backend
    read, made = [], []
    download = type(backend).download
    monkeypatch.setattr(type(backend), "download", lambda *a: read.append(a[3]) or download(*a))
    with observing(lambda _, inputs, outputs, scalars: made.append(outputs[0].storage().nbytes)):
        page = Page(x)
    assert sum(read) < 20_000 and max(made) <= 2**17
    assert "(4, 512, 512) · f32 · cpu · 4.2 MB" in page and "[0, :, :]" in page
    assert {"histogram", "heat map"} <= set(page.tags)


def test_what_each_kind_shows():
    assert "true false 3 1" in Page(gt.tensor([[True, False], [True, True]]))
    assert "NaN inf 1 1" in Page(gt.tensor([gt.inf - gt.inf, gt.inf]))
    assert "op=exp" in Page(gt.ones(3, requires_grad=True).exp())
    assert "Parameter" in Page(nn.Linear(2, 2).weight)
    for plain in (gt.tensor(1.0), gt.zeros((0, 3)), gt.phantom((3, 3))):
        assert plain._repr_html_() is None


def test_a_module_counts_tied_and_frozen_parameters_and_folds_its_twins():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4, bias=False))
    model[3].weight = model[0].weight
    assert "40 parameters · 160 B" in Page(model) and "2 × 20" in Page(model)
    model[1].requires_grad_(False)
    assert "40 parameters, 20 trained" in Page(model) and "2 × 20" not in Page(model)


def test_users_text_stays_text():
    class Layer(nn.Module):
        def extra_repr(self):
            return HOSTILE

    def function(x):
        return x + 1

    function.__name__ = Layer.__name__ = HOSTILE
    curve = gt.LossCurve()
    curve.add(1.0, HOSTILE)
    op = gt.custom_op(lambda x: (x + 1, ()), lambda grad: grad, name=HOSTILE)
    views = [
        nn.ModuleDict({HOSTILE: Layer()}),
        gt.compile(function).explain(gt.ones(2)),
        curve,
        op(gt.ones(2, requires_grad=True)),
    ]
    for page in map(Page, views):
        assert HOSTILE in page and "script" not in page.tags


def test_a_curve_keeps_values_as_they_were_and_no_graph(device):
    curve, weight = gt.LossCurve(), gt.ones((), requires_grad=True)
    curve.add(weight * 5)
    running = gt.zeros(())
    for _ in range(2):
        curve.add(running.add_scalar_(1))
    curve.add(np.float32(0.5), "validation")
    curve.add(gt.inf, step=10)
    curve.add(3)
    assert curve.points() == [(1, 5.0), (2, 1.0), (3, 2.0), (10, gt.inf), (11, 3.0)]
    assert repr(curve) == "LossCurve(loss 3 at step 11, validation 0.5 at step 3)"


def test_a_curve_counts_steps_whichever_line_comes_first():
    curve = gt.LossCurve()
    for name in ("validation", "loss", "loss", "loss", "validation", "loss"):
        curve.add(0.0, name)
    assert [step for step, _ in curve.points()] == [1, 2, 3, 4]
    assert [step for step, _ in curve.points("validation")] == [1, 3]


def test_a_curve_draws_any_range_and_names_its_latest_value():
    curve = gt.LossCurve()
    for step, value in ((-5, 1e308), (10**30, -1e308), (10**30, -1.5e308)):
        curve.add(value, step=step)
    assert "loss -1.5e+308" in Page(curve) and "nan" not in curve._repr_html_()


def test_a_long_curve_stays_small_and_keeps_its_spike():
    curve = gt.LossCurve()
    for step in range(20_000):
        curve.add(100.0 if step == 12_345 else 1.0 + step % 2)
    assert len(curve._repr_html_()) < 20_000
    assert " 10.0" in curve._repr_html_()  # the top of the chart


@pytest.mark.parametrize(
    ("low", "high", "steps", "ticks"),
    [
        (1.613, 5.537, 600, "1 2 3 4 5 6 100 200 300 400 500 600"),
        (0.0043, 0.0291, 3, "0 0.005 0.01 0.015 0.02 0.025 0.03 1 2 3"),
        (-0.31, 0.29, 25_000, "-0.4 -0.3 -0.2 -0.1 0 0.1 0.2 0.3 5,000 10,000"),
        (5.537, 5.537, 1, "5 6 1"),
    ],
)
def test_a_curves_ticks_are_round_and_a_lone_point_is_a_dot(low, high, steps, ticks):
    curve = gt.LossCurve()
    curve.add(high)
    curve.add(low, step=steps)
    curve.add(low, "validation")
    assert ticks in Page(curve) and curve._repr_html_().count('r="5"') == 1


def test_a_curve_refuses_what_it_cannot_draw():
    curve = gt.LossCurve()
    with pytest.raises(gt.ShapeError, match="use mean"):
        curve.add(gt.ones(2))
    with pytest.raises(gt.KindError, match="a Float tensor or a number"):
        curve.add("1")
    with pytest.raises(gt.TraceError, match="return the loss"):
        gt.compile(lambda x: curve.add(x.sum()))(gt.ones(2))
    assert curve.points() == [] and curve._repr_html_() is None
