"""The emulator computes what the compiled kernel would."""

import itertools
import linecache
import math

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_allclose, assert_array_equal
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from gputensor.backends.cuda.emulator import patch
from gputensor.backends.cuda.emulator.values import tensor_of
from gputensor.backends.cuda.launch import CallScalar, Const
from gputensor.core.dtypes import f64, u32
from gputensor.core.errors import DeviceError
from gputensor.triton_kernels.common import strided_offset
from tests.backends.cuda.emulator.emulation import run

BF16 = ml_dtypes.bfloat16
NAN = math.nan
TWO = tl.constexpr(2)


def evaluate(expression, *inputs, dtype=None, shape=None):
    """An expression of the blocks x, y and z, in a generated kernel."""
    names = "xyz"[: len(inputs)]
    out = np.zeros(shape or inputs[0].shape, dtype or inputs[0].dtype)

    def block(name, array):
        return f"{name} + tl.arange(0, {array.size}).reshape({array.shape})"

    source = f"def kernel(out, {', '.join(names)}):\n"
    source += "".join(f"    {n} = tl.load({block(n, x)})\n" for n, x in zip(names, inputs))
    source += f"    tl.store({block('out', out)}, {expression})\n"
    filename, scope = f"<test {hash(source)}>", dict(globals())
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    exec(compile(source, filename, "exec"), scope)
    run(triton.jit(scope["kernel"]), out, *inputs)
    return out


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def f32s(*values):
    return np.array(values, np.float32)


def test_casts_to_bf16_round_to_nearest_even():
    x = f32s(1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -1.999)
    assert evaluate("x.to(tl.bfloat16)", x).tolist() == [1, 1 + 2**-6, 1 + 2**-7, -2]
    toward_zero = evaluate("x.to(tl.bfloat16, fp_downcast_rounding='rtz')", x)
    assert toward_zero.tolist() == [1, 1 + 2**-7, 1, -2 + 2**-7]


@pytest.mark.parametrize("other", [np.float16, np.float32, np.float64, np.int32, np.int64])
def test_casts_between_bf16_and_other_types(other):
    x = (normal(64) * 1000).astype(other)
    assert_array_equal(evaluate("x", x, dtype=BF16), x.astype(BF16))
    assert_array_equal(evaluate("x", x.astype(BF16), dtype=other), x.astype(BF16).astype(other))


@pytest.mark.parametrize("expression", ["x + x", "x * 2.0", "x - tl.sum(x)"])
def test_bf16_arithmetic_is_refused(expression):
    with pytest.raises(DeviceError, match="arithmetic in bf16"):
        evaluate(expression, normal(4, dtype=BF16))


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_dot_of_halves_accumulates_in_f32(dtype):
    x, y = normal(16, 64, dtype=dtype), normal(64, 16, dtype=dtype, seed=1)
    product = evaluate("tl.dot(x, y)", x, y, dtype=np.float32, shape=(16, 16))
    assert_allclose(product, x.astype(np.float64) @ y.astype(np.float64), atol=1e-5)


def test_tf32_keeps_ten_bits_of_mantissa():
    x, y = np.full((16, 16), 1 + 2**-10 + 2**-12, np.float32), np.eye(16, dtype=np.float32)
    assert (evaluate("tl.dot(x, y, input_precision='tf32')", x, y) == 1 + 2**-10).all()
    assert (evaluate("tl.dot(x, y)", x, y) == 1 + 2**-10).all()
    assert_array_equal(evaluate("tl.dot(x, y, input_precision='ieee')", x, y), x)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("tl.maximum(x, y)", [1, 2, NAN, 5]),
        ("tl.minimum(x, y)", [1, 2, NAN, 3]),
        ("tl.maximum(x, y, tl.PropagateNan.ALL)", [NAN, NAN, NAN, 5]),
        ("tl.minimum(x, y, tl.PropagateNan.ALL)", [NAN, NAN, NAN, 3]),
        ("tl.clamp(x, 0.0, 2.5)", [0, 2, 0, 2.5]),
        ("tl.max(x)", [3] * 4),
        ("x.min(0)", [2] * 4),
    ],
)
def test_extremes_drop_nan_unless_asked(expression, expected):
    assert_array_equal(evaluate(expression, f32s(NAN, 2, NAN, 3), f32s(1, NAN, NAN, 5)), expected)


def test_masked_lanes_are_poison_unless_given():
    @triton.jit
    def kernel(x, out, other: tl.constexpr):
        at = tl.arange(0, 2)
        tl.store(out + at, tl.load(x + at, mask=at < 1, other=other))

    out = f32s(0, 0)
    for other, expected in ((None, NAN), (7.0, 7)):
        run(kernel, f32s(1), out, other)
        assert_array_equal(out, [1, expected])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64])
def test_floats_out_of_an_ints_range_give_junk(dtype):
    limits = np.iinfo(dtype)
    result = evaluate("x", np.array([NAN, -1e30, limits.max + 1.0, math.inf]), dtype=dtype)
    assert not set(result.tolist()) & {0, -1, limits.min, limits.max}
    in_range = np.array([limits.min, -0.9, 1.9, 127.5])
    assert evaluate("x", in_range, dtype=dtype).tolist() == [limits.min, 0, 1, 127]


def test_int_division_truncates_and_undefined_results_are_junk():
    x, y = np.array([-7, 7, -7, 7], np.int32), np.array([2, -2, -2, 0], np.int32)
    junk = 0x5A5A5A5A
    assert evaluate("x // y", x, y).tolist() == [-3, -3, 3, junk]
    assert evaluate("x % y", x, y).tolist() == [-1, 1, -1, junk]
    assert evaluate("x >> y", x, np.int32([1, 31, 32, 0])).tolist() == [-4, 0, junk, 7]
    assert evaluate("x << y", x, np.int32([1, 2, 32, 0])).tolist() == [-14, 28, junk, 7]


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_umulhi(dtype):
    limits = np.iinfo(dtype)
    x, y = np.random.default_rng(0).integers(0, limits.max, (2, 64), dtype)
    x[0] = y[0] = limits.max
    expected = [a * b >> limits.bits for a, b in zip(x.tolist(), y.tolist())]
    # A tensor has no u64 dtype, so the bits travel as i64.
    x, y = (v.view(np.int64) if dtype is np.uint64 else v for v in (x, y))
    unsigned = f"tl.{np.dtype(dtype)}"
    result = evaluate(f"tl.umulhi(x.to({unsigned}), y.to({unsigned}))", x, y)
    assert result.view(dtype).tolist() == expected


def test_fma_rounds_once():
    assert evaluate("tl.fma(x, x, y)", f32s(1 + 2**-12), f32s(-1 - 2**-11)) == 2**-24


REFERENCES = {
    **{
        name: getattr(math, name)
        for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sqrt", "sin", "cos")
    },
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    **{name: getattr(math, name) for name in ("pow", "fmod", "copysign", "atan2")},
    "rint": round,
    "round": lambda x: math.floor(x + 0.5),
    "rsqrt": lambda x: x**-0.5,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_libdevice(name, dtype):
    inputs = [np.linspace(0.125, 4, 32, dtype=dtype)]
    if name in ("pow", "fmod", "copysign", "atan2"):
        inputs.append(normal(32, dtype=dtype))
    result = evaluate(f"libdevice.{name}({', '.join('xy'[: len(inputs)])})", *inputs)
    expected = list(map(REFERENCES[name], *(x.tolist() for x in inputs)))
    assert_allclose(result, expected, rtol=4 * np.finfo(dtype).eps)


def test_erf_over_its_whole_range():
    x = np.concatenate([np.linspace(-7, 7, 3072), np.geomspace(1e-300, 1, 1021)])
    x = np.append(x, [NAN, math.inf, -math.inf])
    assert_allclose(evaluate("tl.erf(x)", x), list(map(math.erf, x)), rtol=1e-15)


def test_libdevice_refuses_what_would_not_compile():
    with pytest.raises(DeviceError, match="all fp32 or all fp64, not fp64, fp32"):
        evaluate("libdevice.pow(x, 2.0)", np.ones(2))


@triton.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def product(a, b):
    return a * b


@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_reductions(axis):
    x = np.random.default_rng(0).integers(1, 4, (4, 8))
    references = {
        "tl.reduce(x, {}, product, keep_dims=True)": np.multiply,
        "tl.sum(x, {}, keep_dims=True)": np.add,
        "tl.xor_sum(x, {}, keep_dims=True)": np.bitwise_xor,
    }
    for expression, ufunc in references.items():
        expected = ufunc.reduce(x, axis, keepdims=True)
        assert_array_equal(evaluate(expression.format(axis), x, shape=expected.shape), expected)


def test_argmax_and_sort():
    x = np.random.default_rng(0).integers(0, 5, (4, 16), np.int32)
    assert_array_equal(evaluate("tl.argmax(x, 1)", x, shape=(4,)), x.argmax(1))
    assert_array_equal(evaluate("tl.sort(x)", x), np.sort(x))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_scan_keeps_its_order(axis, reverse):
    x, y = np.random.default_rng(0).integers(-2, 3, (2, 8, 16))
    expected = y.copy()
    scales, shifts = (a.swapaxes(0, axis)[:: -1 if reverse else 1] for a in (x, expected))
    for i in range(1, len(shifts)):
        shifts[i] += shifts[i - 1] * scales[i]
    result = evaluate(f"tl.associative_scan((x, y), {axis}, compose, {reverse})[1]", x, y)
    assert_array_equal(result, expected)


def test_atomics_serve_every_lane():
    @triton.jit
    def kernel(counts, largest, winner, tickets):
        at = tl.program_id(0) * 8 + tl.arange(0, 8)
        tl.store(tickets + at, tl.atomic_add(counts + at % 2, 1, mask=at < 14), mask=at < 14)
        tl.atomic_max(largest + at % 2, at - 3)
        tl.atomic_cas(winner, 0, tl.program_id(0) + 5)

    counts, largest, winner, tickets = (np.zeros(size, np.int32) for size in (2, 2, 1, 14))
    run(kernel, counts, largest, winner, tickets, programs=2)
    assert (counts.tolist(), largest.tolist(), winner[0]) == ([7, 7], [11, 12], 5)
    assert sorted(tickets[::2]) == sorted(tickets[1::2]) == list(range(7))


def test_a_loop_variable_is_a_tensor_of_its_bounds_type():
    @triton.jit
    def kernel(out, start, bits: tl.constexpr):
        total = tl.zeros((), tl.int64)
        for i in range(start + 4, start, -2):
            tl.static_assert(i.dtype.primitive_bitwidth == bits)
            for j in tl.range(3, num_stages=2):
                total += i.to(tl.int64) + j.to(tl.int64)
        tl.store(out, total)

    out = np.zeros(1, np.int64)
    for start, bits in ((10, 32), (2**40, 64)):
        run(kernel, out, start, bits)
        assert out[0] == 6 * start + 24
    with pytest.raises(DeviceError, match="static_assert failed"):
        run(kernel, out, 10, 64)


def test_tuples_constants_and_scalars():
    @triton.jit
    def kernel(tensors, sizes, strides, scalars, dtype: tl.constexpr):
        source, target = tensors
        at = tl.arange(0, 8)
        x = tl.load(source + strided_offset(at, sizes, strides))
        one = strides[0]
        tl.store(target + at, (TWO * x).to(dtype) * scalars[0] + scalars[1] + one.to(dtype))

    x, out = f32s(*range(8)).reshape(4, 2).T, np.zeros(8)
    scalars = (CallScalar(1, f64), CallScalar(0, u32))
    run(kernel, (x, out), (2, 4), (Const(1), 2), scalars, tl.float64, scalars=(2**32 - 1, 0.1))
    assert_array_equal(out, 2 * x.ravel().astype(np.float64) * 0.1 + (2**32 - 1) + 1)


def test_logic_works_by_lane_and_a_branch_on_a_block_is_refused():
    x = np.arange(4)
    assert evaluate("(x > 0 and not x > 2) or False", x).tolist() == [0, 1, 1, 0]
    assert evaluate("(x > 0) + (x > 1)", x).tolist() == [0, 1, 0, 0]
    with pytest.raises(DeviceError, match="a block stands where a scalar is needed"):
        evaluate("x if x > 0 else -x", x)


def test_short_cuts_agree_with_tritons_own_operators():
    general = patch._bound_builtins(tl.tensor)
    short_cuts = patch.short_cuts(general)
    del short_cuts["to"], short_cuts["__getitem__"]

    def outcome(method, x, y):
        try:
            result = method(x, y)
        except Exception as error:
            return type(error)
        return str(result.type), result.handle.data.dtype, result.handle.data.tobytes()

    with patch.emulating(), np.errstate(all="ignore"):
        dtypes = ("float32", "float64", "int32", "int64", "uint32", "uint64", "bool")
        blocks = [tensor_of(np.array([-7, 3]).astype(dtype), (2,)) for dtype in dtypes]
        scalars = [tensor_of(np.array([5], dtype), ()) for dtype in dtypes]
        numbers = [0, 3, -3, 2**24 + 1, 2**31 - 1, 2**40, 0.1, -0.0, 1e-40, 1e40, True]
        for name, x, y in itertools.product(short_cuts, blocks, scalars + numbers):
            assert outcome(short_cuts[name], x, y) == outcome(general[name], x, y), (name, x, y)


@triton.jit
def scaled_tanh(x, count):
    at = tl.arange(0, 8)
    values = libdevice.tanh(tl.load(x + at, mask=at < count, other=0.0))
    tl.store(x + at, values / values.sum(), mask=at < count)


@pytest.mark.parametrize("raises", [False, True])
def test_triton_compiles_after_interpreting(raises, tmp_path):
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.block_type, tl.constexpr, libdevice)
    before = [dict(vars(owner)) for owner in owners]
    if raises:
        with pytest.raises(DeviceError, match="out-of-bounds"):
            run(scaled_tanh, normal(4), 5)
    else:
        run(scaled_tanh, normal(4), 4)
    assert [dict(vars(owner)) for owner in owners] == before

    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path)
        source = ASTSource(scaled_tanh, {"x": "*fp32", "count": "i32"})
        compiled = triton.compile(source, GPUTarget("cuda", 80, 32), {"enable_fp_fusion": True})
    assert "st.global" in compiled.asm["ptx"]
