"""Misuse gives the right class, and a message with the op, what it got and the fix."""

import sys

import numpy as np
import pytest

import gputensor as gt

MISUSE = [
    ("x + ints", gt.KindError, ["add", "Float", "Int", "cast_float"]),
    ("x + x.cast(gt.f64)", gt.DTypeError, ["add", "f32", "f64", "cast(gt.f64)"]),
    ("ints == ints.cast(gt.u8)", gt.DTypeError, ["eq", "i64", "u8"]),
    ("x * mask", gt.KindError, ["mul", "pick"]),
    ("mask * x", gt.KindError, ["*", "pick"]),
    ("2.0 * mask", gt.KindError, ["*", "pick"]),
    ("-mask", gt.KindError, ["Bool"]),
    ("mask == 0", gt.KindError, ["~mask"]),
    ("x & x", gt.KindError, ["&", "Int", "Bool"]),
    ("ints * 0.5", gt.KindError, ["mul", "cast_float"]),
    ("ints < 0.5", gt.KindError, ["lt", "cast_float"]),
    ("ints /= 2", gt.KindError, ["//="]),
    ("ints ** -1", gt.KindError, ["pow", "cast_float"]),
    ("ints.exp()", gt.KindError, ["exp", "cast_float"]),
    ("gt.exp(ints)", gt.KindError, ["exp", "cast_float"]),
    ("gt.exp(1.0)", gt.KindError, ["exp", "gt.tensor"]),
    ("mask.backward()", gt.KindError, ["backward", "Float"]),
    ("ints.requires_grad = True", gt.KindError, ["requires_grad", "cast_float"]),
    ("ints.cast(gt.i8) + 200", gt.DTypeError, ["add", "200", "i8", "-128 to 127"]),
    ("x + np.ones(3)", gt.KindError, ["add", "gt.tensor"]),
    ("np.ones(3) + x", gt.KindError, ["add", "gt.tensor"]),
    ("x == [1, 2, 3]", gt.KindError, ["eq", "gt.tensor"]),
    ("x.add_scalar(x)", gt.KindError, ["broadcast_add"]),
    ("x.add(x[0])", gt.ShapeError, ["add", "(2, 3)", "(3,)", "broadcast_add"]),
    ("x + x.T", gt.ShapeError, ["add", "(2, 3)", "(3, 2)"]),
    ("x[0] += x", gt.ShapeError, ["add_", "(2, 3)", "(3,)"]),
    ("x @ x", gt.ShapeError, ["matmul", "(2, 3)", "3 columns", "2 rows"]),
    ("x.reshape(4, -1)", gt.ShapeError, ["reshape", "(2, 3)", "(4, -1)"]),
    ("x.T.view(6)", gt.ShapeError, ["view", "reshape"]),
    ("x.squeeze(0)", gt.ShapeError, ["squeeze", "(2, 3)"]),
    ("x.permute(0, 0)", gt.ShapeError, ["permute", "once"]),
    ("x.pad((1, 1))", gt.ShapeError, ["pad", "first dim first"]),
    ("x[0].broadcast_as((2, 3)).add_(x)", gt.ShapeError, ["add_", "broadcast", "copy()"]),
    ("gt.cat([x, x.T])", gt.ShapeError, ["cat", "(2, 3)", "(3, 2)"]),
    ("gt.cat(x, x)", gt.KindError, ["cat", "list"]),
    ("gt.stack([x, x[0]])", gt.ShapeError, ["stack", "gt.cat"]),
    ("gt.broadcast_shape((2,), (3,))", gt.ShapeError, ["(2,)", "(3,)"]),
    ("x[:0].max()", gt.ShapeError, ["max", "(0, 3)"]),
    ("x.sum(2)", gt.IndexRangeError, ["sum", "dim 2", "(2, 3)", "-2 to 1"]),
    ("x.max(x)", gt.KindError, ["max", "dim"]),
    ("ints.max(gt.tensor(0))", gt.KindError, ["gt.maximum"]),
    ("ints.min(gt.tensor([0, 1]))", gt.KindError, ["gt.minimum"]),
    ("x.split(sizes=1)", TypeError, ["sizes"]),
    ("x[0].expand(2, 3)[0] = 5", gt.ShapeError, ["setitem", "broadcast", "copy()"]),
    ("x[0] = [5.0, x[1, 0], 5.0]", gt.KindError, ["setitem", "gt.stack"]),
    ("gt.tensor([[1.0], [x[0, 0]]])", gt.KindError, ["gt.stack"]),
    ("x[(None,) * 31]", gt.ShapeError, ["at most 32 dims"]),
    ("x.i(True)", gt.ShapeError, ["1-D mask"]),
    ("range(gt.tensor([2]))", gt.KindError, ["rank 0", "item()"]),
    ("x == 1j", gt.KindError, ["eq", "complex"]),
    ("gt.from_bytes(np.ones((2, 2), 'f4').T, 4)", gt.KindError, ["contiguous"]),
    ("gt.rand(0, 1e5, (2,), dtype=gt.f16)", gt.ArgumentError, ["rand", "f16", "finite"]),
    ("gt.cast(x)", AttributeError, ["x.cast"]),
    ("gt.sum(x, dim=0, axis=0)", gt.KindError, ["sum", "dim, axis"]),
    ("x.narrow(1, 2, 2)", gt.IndexRangeError, ["narrow", "(2, 3)"]),
    ("x.slice(0, 0, 3)", gt.IndexRangeError, ["slice", "(2, 3)"]),
    ("x[2]", gt.IndexRangeError, ["index 2", "size 2"]),
    ("x[0, 0, 0]", gt.IndexRangeError, ["too many", "(2, 3)"]),
    ("x[[2**70]]", gt.IndexRangeError, ["too large"]),
    ("x[x]", gt.KindError, ["cast_int"]),
    ("x[1.0]", gt.KindError, ["float 1.0"]),
    ("x[mask.T]", gt.ShapeError, ["mask", "(3, 2)", "(2, 3)"]),
    ("ints // 0", gt.DivisionError, ["div", "zero"]),
    ("x.cast('f8')", gt.DTypeError, ["'f8'", "bf16"]),
    ("x.cast_int(gt.f32)", gt.KindError, ["cast_int", "f32"]),
    ("x.to('gpu')", gt.DeviceError, ["'gpu'", "cuda"]),
    ("gt.zeros(-1)", gt.ShapeError, ["zeros", "negative"]),
    ("gt.zeros((2.0, 3))", gt.KindError, ["zeros", "int"]),
    ("gt.randint(0, 300, 1, dtype=gt.u8)", gt.DTypeError, ["randint", "u8"]),
    ("gt.tril(3, -1)", gt.KindError, ["tril(k)"]),
    ("gt.FloatTensor([1.0])", gt.KindError, ["gt.tensor"]),
    ("if mask: pass", gt.ShapeError, ["all() or any()"]),
    ("gt.randn(0.0, 1.0, 4)", gt.KindError, ["randn(mean, std, (2, 3))"]),
    ("x[None][0, :, [1, 2]]", gt.IndexRangeError, ["x[0][:, [1, 2]]", "x[[0], :, [1, 2]]"]),
    ("x.repeat(2)", gt.ShapeError, ["repeat", "tile", "repeat_interleave"]),
    ("x.scatter_(1, ints * 3, 5.0)", gt.IndexRangeError, ["scatter", "index 3"]),
    ("x.scatter(1, ints, x[:1])", gt.ShapeError, ["scatter", "(2, 3)", "(1, 3)"]),
    ("x.masked_scatter(mask, x[0])", gt.IndexRangeError, ["masked_scatter"]),
    ("x.repeat_interleave(-ints[0], 1)", gt.ShapeError, ["repeat_interleave", "at least 0"]),
    ("x.repeat_interleave(ints[0], 1, output_size=4)", gt.IndexRangeError, ["repeat_interleave"]),
    ("x.sum(dtype=gt.long)", gt.KindError, ["sum", "Float"]),
    ("x.data = x + 1", gt.KindError, ["copy_"]),
    ("gt.full_like(x, None)", gt.KindError, ["full_like", "number"]),
    ("x.grad", AttributeError, ["grads = loss.backward()", "grads[w]"]),
    ("x.grad = None", AttributeError, ["grads = loss.backward()"]),
    ("x.astype(gt.f64)", AttributeError, ["cast(dtype)"]),
]


@pytest.mark.parametrize(("code", "error", "words"), MISUSE, ids=[case[0] for case in MISUSE])
def test_misuse(code, error, words):
    x = gt.ones((2, 3))
    with pytest.raises(error) as caught:
        exec(code, {"gt": gt, "np": np, "x": x, "ints": x.cast_int(), "mask": x > 0})
    assert [word for word in words if word not in str(caught.value)] == [], caught.value
    assert x.to_vec() == [1] * 6


def test_each_error_is_also_the_builtin_that_python_code_would_catch():
    builtins = {
        TypeError: [gt.KindError, gt.DTypeError],
        ValueError: [gt.ShapeError, gt.ArgumentError, gt.FormatError],
        IndexError: [gt.IndexRangeError],
        ZeroDivisionError: [gt.DivisionError],
        MemoryError: [gt.OutOfMemoryError],
        RuntimeError: [gt.DeviceError, gt.AutogradError, gt.MetaTensorError, gt.TraceError],
    }
    for builtin, errors in builtins.items():
        assert all(issubclass(error, builtin) and issubclass(error, gt.Error) for error in errors)
    assert not issubclass(gt.ArgumentError, gt.ShapeError)


def test_hasattr_tells_the_kinds_apart():
    assert hasattr(gt.ones(1), "exp") and not hasattr(gt.arange(1), "exp")


def test_the_traceback_of_a_misspelt_method_offers_the_right_one(capsys):
    with pytest.raises(AttributeError) as caught:
        gt.ones(1).sofmax(0)
    sys.__excepthook__(caught.type, caught.value, caught.tb)
    assert "Did you mean: 'softmax'?" in capsys.readouterr().err


def test_what_a_kind_lacks_is_not_listed():
    for ints in (gt.IntTensor, gt.arange(1)):
        assert {"abs", "exp", "grad", "astype"} & set(dir(ints)) == {"abs"}


def test_a_dtype_equals_its_names():
    assert all(gt.f32 == name for name in ("f32", "float32", np.float32, np.dtype("f4")))
    assert not any(gt.f32 == other for other in ("f64", "text", np.float64, gt.f64, None, 4))


@pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
def test_clamping_without_bounds_gives_a_copy(device, wrap):
    x = gt.tensor([-1.0, 2.0], requires_grad=True)
    y = wrap(lambda x: x.clamp(None, None))(x)
    assert y.tolist() == [-1, 2] and y.backward()[x].tolist() == [1, 1]
    assert y.detach().clamp_().add_scalar_(1).tolist() == [0, 3] and x.tolist() == [-1, 2]
    assert gt.clamp(gt.tensor([3])).tolist() == [3]


@pytest.mark.parametrize("eps", [-1e-6, float("nan")])
def test_rms_norm_refuses_a_negative_eps(eps):
    with pytest.raises(gt.ArgumentError, match="eps must be at least 0"):
        gt.ones(2).rms_norm(gt.ones(2), eps)
