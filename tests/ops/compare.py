"""Holds a result against its reference."""

import math

import numpy as np

import gputensor as gt
from tests.ops.cases import PAIRS, Stored, converted
from tests.ops.table.op import FLOATS, INTS

CLASSES = {gt.Kind.FLOAT: gt.FloatTensor, gt.Kind.INT: gt.IntTensor, gt.Kind.BOOL: gt.BoolTensor}


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple) else (results,)


@np.errstate(all="ignore")
def reference_of(case, operands):
    """The expected results, or None if the op must refuse these operands."""
    arrays = converted(operands, Stored.elements if case.op.views else Stored.exact)
    try:  # whether a view is possible depends on the strides
        return as_tuple(case.op.reference(*arrays))
    except ValueError:
        if case.op.may_refuse:
            return None
        raise


def assert_all(holds, found, expected):
    if not np.all(holds):
        wrong = np.argwhere(~np.asarray(holds))
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {found.size} elements are wrong; "
            f"at {first}, {found[first]!r} should be {expected[first]!r}"
        )


def _rounded(values, dtype):
    return values.astype(dtype._compute._numpy).astype(dtype._numpy).astype(np.float64)


@np.errstate(all="ignore")
def assert_rounds_from(found, expected, dtype, error):
    """Each element is what rounding once makes of some value within `error` of the expected."""
    found, error = found.astype(np.float64), np.where(np.isfinite(expected), error, 0)
    low, high = _rounded(expected - error, dtype), _rounded(expected + error, dtype)
    close = (low <= found) & (found <= high)
    assert_all(np.where(np.isnan(expected), np.isnan(found), close), found, expected)


@np.errstate(all="ignore")
def _assert_floats(case, found, expected, dtype):
    op, limits = case.op, np.finfo(dtype._compute._numpy)
    growth = math.sqrt(math.prod(case.setting.shape)) if op.accumulates else 1
    ulp = float(limits.eps) * (abs(expected) + op.floor) + float(limits.smallest_subnormal)
    assert_rounds_from(found, expected, dtype, op.ulps * growth * ulp)
    if op.signed_zero and case.setting is PAIRS:
        same_sign = np.signbit(found.astype(np.float64)) == np.signbit(expected)
        assert_all(same_sign | (expected != 0) | (found != 0), found, expected)


def _wrapped(values, dtype):
    values = np.asarray(values)
    if values.dtype == object:
        try:
            values = values.astype(np.int64)
        except OverflowError:
            values = np.asarray(values % 2**64, object).astype(np.uint64)
    return values.astype(dtype._numpy)


def assert_results(case, results, references):
    dtypes = case.op.gives(case.dtype)
    assert len(results) == len(references)
    for place, (result, expected) in enumerate(zip(results, references)):
        dtype = dtypes[place] if isinstance(dtypes, tuple) else dtypes
        if isinstance(dtype, type):
            assert type(result) is dtype
            assert result == expected
            continue
        assert type(result) is CLASSES[dtype.kind]
        assert result.dtype is dtype
        assert result.shape == np.shape(expected)
        assert result.device == gt.default_device()
        found = result.numpy()
        if dtype in FLOATS:
            _assert_floats(case, found, np.asarray(expected, np.float64), dtype)
        else:
            expected = _wrapped(expected, dtype) if dtype in INTS else np.asarray(expected, bool)
            assert_all(found == expected, found, expected)
