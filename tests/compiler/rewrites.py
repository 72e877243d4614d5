"""Helpers for the tests of the compiler's rewrites."""

import numpy as np

import gputensor as gt
from tests.compile_check import check_compiles

TOLERANCES = {gt.f32: 2e-5, gt.bf16: 2e-2, gt.f16: 3e-3}


def ops_of(compiled, *arguments):
    """The names of the calls that `explain` lists."""
    return [row[0] for part in compiled.explain(*arguments)._parts for row in part.rows]


def values(tensor):
    return tensor.detach().cast(gt.f64).to_device("cpu").numpy()


def assert_close(got, expected, dtype):
    """Within rounding of the largest value. NaNs must match."""
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected):
        theirs = values(theirs) if isinstance(theirs, gt.Tensor) else np.asarray(theirs)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(values(ours), theirs, rtol=0, atol=TOLERANCES[dtype] * scale)


def launches_of(build, gpu="h100"):
    """Those of the compiled function that `build` gives, in a dry run."""
    launches = []
    with gt.dry_run(gpu):
        work = gt.compile(build())
        gt.default_device()._backend.runtime.compile_ahead = launches.extend
        work()
    return launches


def audited(build, kernel, gpu="h100"):
    launches = [each for each in launches_of(build, gpu) if each.kernel.__name__ == kernel]
    return [found for _, found in check_compiles(launches, gpu)]
