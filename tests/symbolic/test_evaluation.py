"""Feeds, variables, hooks, devices and scale."""

import gc
import re
import runpy
import weakref

import numpy as np
import pytest

import gputensor as gt
from gputensor import symbolic as sym


def test_feeds_of_every_form(device):
    x = sym.placeholder((-1, 2))
    rows = [[1, 2], [3, 4]]
    tensors = [gt.tensor(rows, dtype=gt.f64, requires_grad=True), gt.tensor(rows, device="cpu")]
    for feed in (rows, np.float64(rows), np.float32(rows).T.copy().T, *tensors):
        result = (x * 2).eval({x: feed})
        assert (result.dtype, result.device, result.requires_grad) == (gt.f32, device, False)
        assert result.tolist() == [[2, 4], [6, 8]]
    assert x.eval({x: np.zeros((0, 2))}).shape == (0, 2)


def test_python_floats_keep_their_precision_in_f64():
    x = sym.placeholder((), gt.f64)
    assert x.eval({x: 0.1}).item() == 0.1


@pytest.mark.parametrize(
    ("dtype", "feed", "error"),
    [
        (gt.f32, [1.0, 2.0], gt.ShapeError),
        (gt.f32, [[1.0]], gt.ShapeError),
        (gt.f32, [["a", "b"]], gt.KindError),
        (gt.i64, [[1.5, 2.0]], gt.KindError),
        (gt.u8, np.array([[1, 256]]), gt.DTypeError),
        (gt.bool, [[0, 2]], gt.KindError),
    ],
)
def test_a_bad_feed_is_refused_before_anything_runs(dtype, feed, error):
    seen = []
    early, x = sym.ones(1).with_fn(seen.append), sym.placeholder((-1, 2), dtype)
    with pytest.raises(error, match=re.escape(repr(x))):
        sym.eval([early, x], {x: feed})
    assert not seen


def test_only_needed_placeholders_must_be_fed():
    x, y = sym.placeholder(1), sym.placeholder(1)
    assert (x + 1).eval({x: [1]}).tolist() == [2]
    with pytest.raises(ValueError, match="missing for " + re.escape(repr(y))):
        (x + y).eval({x: [1]})
    with pytest.raises(gt.KindError, match="only placeholders"):
        x.eval({x: [1], x + 1: [2]})


def test_an_error_names_the_node_and_the_line_that_built_it():
    bad = sym.ones((2, 3)) @ sym.ones((2, 3))
    with pytest.raises(gt.ShapeError) as caught:
        bad.sum().eval()
    assert f"{bad!r}, built at {__file__}:" in str(caught.value)
    with pytest.raises(ZeroDivisionError) as caught:
        sym.ones(1).with_fn(lambda _: 1 / 0).eval()
    assert "hook#" in caught.value.__notes__[0]


@pytest.mark.parametrize("order", [1, -1])
def test_a_call_reads_old_values_and_writes_at_its_end(device, order):
    a, b = sym.variable([[1.0, 2.0], [3.0, 4.0]]), sym.variable(np.zeros((2, 2), np.float32))
    targets = [sym.assign(a, b), a, sym.assign(b, a.T), b[0], a + b]
    results = sym.eval(targets[::order])[::order]
    assert (a.eval().tolist(), b.eval().tolist()) == ([[0, 0], [0, 0]], [[1, 3], [2, 4]])
    sym.eval([sym.assign(a, 7), sym.assign(b, np.ones((2, 2)))])
    assert (a + b).eval().tolist() == [[8, 8], [8, 8]]
    old = [[1, 2], [3, 4]]
    assert [r if r is None else r.tolist() for r in results] == [None, old, None, [0, 0], old]


def test_a_failed_call_writes_nothing(device):
    a, b = sym.variable([1.0]), sym.variable([2.0])
    good = sym.assign(a, a + 1)
    for other, error in [
        (sym.assign(b, sym.ones(2)), gt.ShapeError),
        (sym.assign(b, sym.ones(1, gt.f64)), gt.DTypeError),
        (sym.assign(a, b), ValueError),
        (sym.assign(b, b[sym.constant([5])]), gt.IndexRangeError),
    ]:
        with pytest.raises(error):
            sym.eval([good, other])
            gt.synchronize()
    assert (a.eval().item(), b.eval().item()) == (1, 2)
    sym.eval([good, good])
    assert a.eval().item() == 2


def test_results_belong_to_the_caller():
    c, x, feed = sym.constant([1.0, 2.0]), sym.placeholder(2), gt.zeros(2)
    y = x + c
    results = sym.eval([c, c.view(), x, y, y, *sym.grad([y.sum()], [x, c])], {x: feed})
    for result in results:
        result += 10
    assert [result[0].item() for result in results] == [11, 11, 10, 11, 11, 11, 11]
    assert (c.eval().tolist(), feed.tolist()) == ([1, 2], [0, 0])


def test_persistent_arrays(device):
    v, c = sym.variable([1.0, 2.0]), sym.constant([3.0, 4.0])
    y = v + c
    assert [node.has_persistent_array() for node in (v, c, y)] == [True, True, False]
    assert y.get_persistent_array() is c.get_persistent_array_mut() is None
    mutable, frozen = v.get_persistent_array_mut(), c.get_persistent_array()
    mutable[0] = 10
    for write in (frozen.zero_, frozen[1:].neg_, lambda: frozen.__setitem__([0], 0)):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert y.eval().tolist() == [13, 6] and (frozen + 1).tolist() == [4, 5]
    sym.assign(v, y).eval()
    assert mutable.tolist() == v.get_persistent_array().tolist() == [13, 6]


def test_a_graph_goes_to_a_gpu_and_never_leaves_one(kernel_device):
    with gt.Device("cpu"):
        v, x = sym.variable([1.0]), sym.placeholder(1)
        y = v + x + sym.ones(1)
        assert y.eval({x: [1]}).device == "cpu"
        assert y.eval({x: gt.ones(1, device=kernel_device)}).device is kernel_device
    result, _ = sym.eval([y, sym.assign(v, y)], {x: [1]})
    assert result.device is kernel_device
    assert (v.get_persistent_array().device, v.eval().item()) == ("cpu", 3)


def test_hooks_fire_once_a_call(capsys):
    seen = []
    x = sym.constant([1.0, 2.0]).p().ps().with_hook(sym.Hook.PrintShape)
    y = x.with_fn(lambda value: seen.append(value.mul_scalar_(2)))
    assert not capsys.readouterr().out
    for _ in range(2):
        assert sym.eval([y * y, y, *sym.grad([y * y], [x])])[2].tolist() == [2, 4]
        assert capsys.readouterr().out == f"{gt.tensor([1.0, 2.0])}\n(2,)\n(2,)\n"
    assert [value.tolist() for value in seen] == [[2, 4]] * 2


def test_ten_thousand_deep():
    y = x = sym.placeholder(())
    for _ in range(10_000):
        y = y + 1
    assert len(repr(y)) < 50
    assert [r.item() for r in sym.eval([y, *sym.grad(y, x)], {x: 0})] == [10_000, 1]
    first = weakref.ref(x)
    del x, y
    assert first() is None


@pytest.mark.parametrize("with_gradient", [False, True])
def test_memory_is_freed_as_evaluation_goes(with_gradient):
    counter, held = gt.Device("cpu")._memory, []
    y = x = sym.ones(1000)
    for _ in range(30):
        y = (y.tanh() + 1).with_fn(lambda _: held.append(counter.held()))
    if with_gradient:  # of the last op alone, so nothing before it is kept
        (y,) = sym.grad([y.exp()], [y])
    gc.collect()
    before = counter.held()
    y.eval()
    assert max(held) - before <= 3 * 4000 and counter.held() == before
    sym.grad([y], [x])[0].with_fn(lambda _: held.append(counter.held())).eval()
    assert held[-1] - before <= 4 * 4000 < 30 * 4000 <= held[-2] - before


def test_the_example_learns(pytestconfig, capsys):
    runpy.run_path(pytestconfig.rootpath / "examples/symbolic_classifier.py")["main"]()
    *progress, shape, accuracy = capsys.readouterr().out.splitlines()
    assert len(progress) == 4 and shape == "(1000, 3)"
    assert float(accuracy.split()[-1]) > 0.97
