"""Compares a function's value and derivatives with float64 PyTorch's, and plans it at full size."""

from contextlib import contextmanager

import numpy as np
import torch

import gputensor as gt
from gputensor.core.device import default_device
from gputensor.core.dispatch import observing
from gputensor.core.dtypes import Kind
from gputensor.core.tensor import empty
from gputensor.tensors.dry_runs import dry_run
from tests.backends.cuda.planners.harness import TOLERANCES, fetch, place, random_array
from tests.compile_check import collecting_launches


def leaf(array, device, layout="contiguous"):
    return place(array, device, layout).requires_grad_()


def random_leaf(shape, dtype, device, layout="contiguous", seed=0):
    return leaf(random_array(shape, dtype, seed), device, layout)


def random_labels(shape, classes, device, ignored=-100, layout="contiguous"):
    """The first is the last class, and every third after the second is ignored."""
    labels = np.asarray(np.random.default_rng(1).integers(0, classes, shape))
    labels.flat[:1], labels.flat[2::3] = classes - 1, ignored
    return place(labels, device, layout)


def in_torch(value):
    if not isinstance(value, gt.Tensor):
        return value
    if value.dtype.kind is Kind.INT:
        return torch.tensor(fetch(value).astype(np.int64))
    return torch.tensor(fetch(value).astype(np.float64), requires_grad=value.requires_grad)


def assert_matches(actual, expected, tolerance):
    """Relative to each value, or to the largest finite one."""
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(
        fetch(actual).astype(np.float64), expected, tolerance, tolerance * scale + 1e-30
    )


def compare(ours, theirs, *args, second=False, tolerance=None, **kwargs):
    """Check the value, the gradients of the leaves and perhaps theirs. Gives our value."""
    their_args, their_kwargs = [*map(in_torch, args)], {k: in_torch(v) for k, v in kwargs.items()}
    pairs = zip((*args, *kwargs.values()), (*their_args, *their_kwargs.values()))
    leaves, their_leaves = zip(*(p for p in pairs if getattr(p[1], "requires_grad", False)))

    def check(actual, expected):
        assert_matches(actual, expected, tolerance or TOLERANCES[actual.dtype])

    def random_like(x, seed):
        return place(np.asarray(random_array(x.shape, x.dtype, seed)), x.device)

    out, expected = ours(*args, **kwargs), theirs(*their_args, **their_kwargs)
    check(out, expected)
    seed = random_like(out, 7)
    grads = out.backward(seed, create_graph=second)
    their_grads = torch.autograd.grad(expected, their_leaves, in_torch(seed), create_graph=second)
    for x, their_grad in zip(leaves, their_grads):
        check(grads[x], their_grad)
    if second:
        directions = [random_like(x, 8) for x in leaves]
        along = sum((grads[x] * d).sum_all() for x, d in zip(leaves, directions))
        their_along = sum((g * in_torch(d)).sum() for g, d in zip(their_grads, directions))
        seconds = along.backward()
        wanted = torch.autograd.grad(their_along, their_leaves, allow_unused=True)
        for x, their_second in zip(leaves, wanted):
            if their_second is not None:
                check(seconds[x], their_second)
    return out


@contextmanager
def recording_primitives():
    """Yield a list of (primitive, inputs' shapes) for each dispatch."""
    seen = []
    with observing(lambda p, inputs, *_: seen.append((p, [x.shape for x in inputs]))):
        yield seen


@contextmanager
def planning(gpu):
    """Yield the list of a dry run's launches."""
    with dry_run(gpu), collecting_launches(gpu) as launches:
        yield launches


def unwritten(shape, dtype, requires_grad=False):
    x = empty(shape, dtype, default_device())
    return x.requires_grad_() if requires_grad else x
