"""Derivatives: against finite differences of the references in f64, and f64's in other dtypes."""

from math import prod

import ml_dtypes
import numpy as np
import pytest

import gputensor as gt
from gputensor.ops.op import decomposed
from tests.ops.cases import AROUND_A_BLOCK, SMALL, Stored, all_cases, converted, sampled
from tests.ops.compare import as_tuple, assert_all
from tests.ops.derivatives import can_run, differentiable, joined, traced
from tests.ops.table import OPS, by_name
from tests.ops.table.reductions import FUSED

NAMED = by_name(filter(differentiable, OPS))
STEP = 1e-4
WITHOUT_TIES = [setting for setting in SMALL if setting.name != "broadcast"]


def cases_for(op, dtypes, exhaustive, settings):
    cases = [case for case in all_cases(op, settings, dtypes) if can_run(case)]
    if exhaustive:
        return cases
    return sampled([case for case in cases if prod(case.setting.shape) > 1], 1)


def noise(shape, dtype, layout, seed):
    """Values that every Float dtype holds exactly."""
    values = np.random.default_rng(seed).integers(-32, 33, shape) / 16
    return Stored.of(np.asarray(values, dtype._numpy), layout)


def first_derivatives(case, operands, create_graph=False):
    """The leaves, the seed that weights the result, and the leaves' gradients."""
    leaves, result = traced(case.op, converted(operands, Stored.tensor))
    seed = noise(result.shape, result.dtype, case.setting.layouts[0], seed=0).tensor()
    grads = result.backward(seed.requires_grad_(create_graph), create_graph=create_graph)
    for leaf in leaves:
        assert (grads[leaf].shape, grads[leaf].dtype) == (leaf.shape, leaf.dtype)
    return leaves, seed, [grads[leaf] for leaf in leaves]


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).astype(np.float64)


def as_function(op, operands):
    """The reference as a function between vectors, and the point that the operands make."""
    arguments = converted(operands, Stored.exact)
    places = [i for i, value in enumerate(operands) if isinstance(value, Stored) and value.is_float]

    def function(point):
        given, start = list(arguments), 0
        for place in places:
            given[place] = point[start : start + given[place].size].reshape(given[place].shape)
            start += given[place].size
        results = as_tuple(op.reference(*given))
        return flat(results[:1] if isinstance(op.gives(gt.f64), tuple) else results)

    return function, flat(arguments[place] for place in places)


def slope(function, point, direction):
    return (function(point + STEP * direction) - function(point - STEP * direction)) / (2 * STEP)


def assert_close(found, expected, tolerance):
    """Where the reference is NaN, as for the variance of one value, it has no derivative."""
    size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    assert_all((abs(found - expected) <= tolerance * size) | np.isnan(expected), found, expected)


@np.errstate(all="ignore")
def check_by_finite_differences(case):
    operands = case.operands()
    function, point = as_function(case.op, operands)
    _, seed, grads = first_derivatives(case, operands)
    weights = flat([seed.numpy()])

    def gradient(at):
        return np.array([weights @ slope(function, at, unit) for unit in np.eye(point.size)])

    expected = gradient(point)
    assert_close(flat(grad.numpy() for grad in grads), expected, 1e-6)

    # A recorded backward pass may take another path, and is a function of the seed too.
    leaves, seed, grads = first_derivatives(case, operands, create_graph=True)
    recorded = joined(grads)
    assert_close(flat([recorded.numpy()]), expected, 1e-6)
    direction = noise(recorded.shape, gt.f64, case.setting.layouts[-1], seed=1)
    second = recorded.backward(direction.tensor())
    by_leaves, by_seed = (
        flat(second[x].numpy() if x in second else np.zeros(x.shape) for x in tensors)
        for tensors in (leaves, [seed])
    )
    along = flat([direction.exact()]) / 2
    assert_close(by_seed, 2 * slope(function, point, along), 1e-6)
    assert_close(by_leaves, 2 * slope(gradient, point, along), 1e-4)


def in_f64(stored):
    return stored._replace(memory=stored.memory.astype(np.float64)) if stored.is_float else stored


@np.errstate(all="ignore")
def check_against_f64(case):
    operands = case.operands()
    *_, grads = first_derivatives(case, operands)
    with gt.Device("cpu"), decomposed():
        *_, exact = first_derivatives(case, converted(operands, in_f64))
    # Some rules start from the rounded result, so a gradient is not rounded only once.
    tolerance = float(ml_dtypes.finfo(case.dtype._numpy).eps) * (16 if case.dtype is gt.f32 else 2)
    for grad, wanted in zip(grads, exact):
        assert_close(flat([grad.numpy()]), flat([wanted.numpy()]), tolerance)


def check_op(op, exhaustive):
    if as_tuple(op.gives(gt.f64))[0] is gt.f64:
        settings = SMALL if op.smooth_at_ties else WITHOUT_TIES
        for case in cases_for(op, [gt.f64], exhaustive, settings):
            with case.named():
                check_by_finite_differences(case)
    if exhaustive or not op.is_form:
        settings = SMALL if op.is_form else SMALL + AROUND_A_BLOCK
        for case in cases_for(op, [gt.f32, gt.bf16, gt.f16], exhaustive, settings):
            with case.named():
                check_against_f64(case)


@pytest.mark.parametrize("name", NAMED)
def test_derivatives(name, exhaustive):
    for op in NAMED[name]:
        check_op(op, exhaustive)


@pytest.mark.parametrize("op", FUSED, ids=str)
def test_derivatives_of_the_decomposition(op, exhaustive):
    with decomposed():
        check_op(op, exhaustive)
