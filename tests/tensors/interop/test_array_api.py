"""The Array API namespace against the standard's own strict one, and einops against NumPy."""

import subprocess
import sys

import array_api_strict as strict
import einops
import einops.array_api
import numpy as np
import pytest

import gputensor as gt

xp = gt.zeros(1, device="cpu").__array_namespace__()
LEFT_OUT = {"complex64", "complex128", "conj", "real", "imag", "fft", "uint64"}
LATER = """count_nonzero cumulative_prod diff nextafter reciprocal take_along_axis isin
    broadcast_shapes eig eigvals"""
DATA = {
    "x": np.array([[0.5, -1.5, 2.5], [0.25, 3.0, -0.75]]),
    "small": np.array([0.125, 0.5, 0.75], np.float32),
    "square": np.array([[2.0, 1.0], [1.0, 3.0]]),
    "ints": np.array([[3, -1, 2], [2, 7, 3]], np.int16),
    "counts": np.array([1, 0, 2], np.uint16),
    "mask": np.array([True, False, True]),
}
UNARY = """abs acos asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan log
    log1p log2 log10 negative positive round sign signbit sin sinh sqrt square tan tanh trunc
    zeros_like ones_like unique_values"""
BINARY = """add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal
    logaddexp maximum minimum multiply not_equal remainder subtract matmul vecdot linalg.cross"""
OF_INTS = """add bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift pow"""
REDUCTIONS = "sum prod max min mean std var all any argmax argmin linalg.vector_norm"
OF_MATRICES = """cholesky det diagonal eigvalsh inv matrix_norm matrix_rank matrix_transpose pinv
    qr slogdet svdvals trace"""
CALLS = [
    *(f"xp.{name}(small)" for name in UNARY.split()),
    *(f"xp.{name}(x, small)" for name in BINARY.split()),
    *(f"xp.{name}(ints, counts)" for name in OF_INTS.split()),
    *(f"xp.{name}(ints)" for name in ["bitwise_invert", "ceil", "isnan", "sum", "square"]),
    *(f"xp.logical_{name}(mask, xp.flip(~mask))" for name in ("and", "or", "xor")),
    *(f"xp.{name}(x), xp.{name}(x, axis=0, keepdims=True)" for name in REDUCTIONS.split()),
    *(f"xp.linalg.{name}(square)" for name in OF_MATRICES.split()),
    "xp.acosh(small + 1), xp.logical_not(mask), xp.clip(x, 0, small), xp.where(mask, x, small)",
    "xp.arange(5), xp.arange(1, stop=0, step=-0.25, dtype=xp.float64), xp.full((2,), 7)",
    "xp.linspace(0, 1, num=4, endpoint=False, dtype=xp.float32), xp.eye(2, 3, k=1, dtype=xp.int8)",
    "xp.full_like(ints, 4), xp.zeros((2, 1), dtype=xp.bool), xp.ones(3, dtype=xp.uint8)",
    "*xp.meshgrid(x[0, :], x[:, 0]), xp.tril(x, k=1), xp.triu(x), *xp.broadcast_arrays(x, mask)",
    "xp.concat([x, small[None, :]]), xp.concat([ints, counts], axis=None)",
    "xp.stack([x, x], axis=1), xp.isfinite(ints)",
    "xp.expand_dims(x, axis=-1), xp.squeeze(x[:1, :], axis=0), xp.flip(x), *xp.unstack(x, axis=1)",
    "xp.moveaxis(x, 0, -1), xp.permute_dims(x, (1, 0)), xp.reshape(x, (-1, 2), copy=True)",
    "xp.repeat(x, 2), xp.repeat(x, xp.astype(counts, xp.int64), axis=1), xp.tile(small, (2, 2))",
    "xp.roll(x, 1), xp.roll(x, 1, axis=(0, 1)), xp.take(x, counts, axis=1)",
    "xp.tensordot(x, x, axes=([0], [0])), *xp.nonzero(ints - 2), xp.broadcast_to(small, (2, 3))",
    "xp.searchsorted(small, x, side='right'), xp.sort(x, axis=0, descending=True)",
    "xp.argsort(ints, axis=0), xp.argsort(xp.reshape(ints, (-1,)), descending=True)",
    "*xp.unique_all(ints), *xp.unique_counts(ints), *xp.unique_inverse(ints)",
    "xp.cumulative_sum(x, axis=-1, include_initial=True), xp.sum(ints, dtype=xp.int8)",
    "xp.var(x, axis=(0, 1), correction=1), xp.sum(x, axis=()), xp.linalg.outer(small, x[0, :])",
    "xp.linalg.solve(xp.stack([square, 2 * square]), square), xp.linalg.solve(square, x[:, 0])",
    "xp.linalg.svd(x, full_matrices=False).S, xp.linalg.eigh(square).eigenvalues",
    "xp.linalg.matrix_power(square, -3), xp.linalg.vector_norm(x, axis=())",
]


def test_every_name_of_the_standard_is_there():
    for theirs, ours in ((strict, xp), (strict.linalg, xp.linalg)):
        names = {name for name in theirs.__all__ if "strict" not in name.lower()}
        names -= {*LEFT_OUT, *LATER.split(), "__version__", "Device"}
        assert len(names) > 20 and not {name for name in names if not hasattr(ours, name)}


@pytest.mark.parametrize("code", CALLS)
def test_a_call_gives_what_the_strict_namespace_does(code):
    def run(namespace):
        arrays = {name: namespace.asarray(array.copy()) for name, array in DATA.items()}
        results = eval(f"({code},)", {"xp": namespace, **arrays})
        return [x for each in results for x in (each if isinstance(each, tuple) else [each])]

    for got, expected in zip(run(xp), run(strict), strict=True):
        np.testing.assert_allclose(got.numpy(), np.from_dlpack(expected), 1e-6, strict=True)


def test_dtypes_promote_and_are_described_as_in_the_standard():
    info = xp.__array_namespace_info__()
    for name, dtype in info.dtypes().items():
        theirs = getattr(strict, name)
        for kind in ("bool", "integral", "unsigned integer", ("real floating", "signed integer")):
            assert xp.isdtype(dtype, kind) == strict.isdtype(theirs, kind)
        for other_name, other in info.dtypes().items():
            assert xp.can_cast(dtype, other) == strict.can_cast(theirs, getattr(strict, other_name))
    assert xp.result_type(gt.u32, gt.i8) is gt.i64 and xp.result_type(gt.bf16, gt.f16) is gt.f32
    assert (xp.finfo(gt.ones(1)).eps, xp.iinfo(xp.int8).min) == (2**-23, -128)
    with pytest.raises(gt.KindError, match="astype"):
        xp.add(gt.ones(1), gt.arange(1))
    with pytest.raises(gt.ArgumentError, match=r"2023\.12"):
        gt.ones(1).__array_namespace__(api_version="2099.12")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: einops.rearrange(x, "b (h p) c -> (c b) p h", p=2),
        lambda x: einops.rearrange([x, x], "n b h c -> b (n h) c"),
        lambda x: einops.repeat(x, "b h c -> r b (h s) c", r=2, s=3),
        lambda x: einops.reduce(x, "b (h p) c -> h b", "mean", p=2),
        lambda x: einops.reduce(x, "b h c -> 1 c", "max"),
        lambda x: einops.reduce(x > 3, "b h c -> h", "all"),
        lambda x: einops.einsum(x, x, "b row c, b column c -> row column"),
        lambda x: einops.unpack(*einops.pack([x, x[:, 0]], "b * c"), "b * c")[1],
        lambda x: einops.array_api.repeat(x, "b h c -> c (b h r)", r=2),
        lambda x: einops.array_api.reduce(x, "b h c -> h", "sum"),
    ],
)
def test_einops_gives_what_it_does_for_numpy(call, device):
    array = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
    np.testing.assert_array_equal(call(gt.tensor(array)).numpy(), call(array), strict=True)


def test_einops_differentiates_and_compiles():
    step = gt.compile(gt.grad(lambda x: einops.repeat(x, "a b -> (b r) a", r=3).sqr()))
    for value in range(4):
        assert step(gt.full((1, 2), float(value))).tolist() == [[6 * value] * 2]


@pytest.mark.parametrize(
    "imports",
    [
        "import einops, gputensor as gt",
        "import gputensor as gt; assert not {'einops', 'gputensor.array_api'} & set(sys.modules);"
        "import einops",
    ],
)
def test_einops_may_be_imported_first_or_last(imports):
    use = "gc.collect(); assert einops.rearrange(gt.phantom((2, 3)), 'a b -> b a').shape == (3, 2)"
    subprocess.run([sys.executable, "-c", f"import gc, sys; {imports}; {use}"], check=True)
