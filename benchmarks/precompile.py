"""Compiles the candidates that `benchmarks.tune` will time, while the GPU is free for other work.

The tuner needs the GPU alone, and would keep it waiting for the compiler at each new problem.
"""

import argparse
from collections.abc import Iterator
from unittest import mock

import gputensor as gt
from benchmarks import tune
from gputensor.backends.cuda.backend import CudaBackend
from gputensor.backends.cuda.gpus import KNOWN_GPUS, Gpu
from gputensor.backends.cuda.launch import Launch
from gputensor.backends.cuda.plan import make_plan


def candidates(gpu: Gpu, smoke: bool) -> Iterator[Launch]:
    """The problems come from a dry run for the most similar GPU that is known."""
    similar = min(KNOWN_GPUS, key=lambda name: abs(KNOWN_GPUS[name].arch - gpu.arch))
    with gt.dry_run(similar):
        tuner = _backend().tuner
        with mock.patch.object(tuner, "plan", wraps=tuner.plan) as spy:
            for work in tune.workloads(smoke):
                work()
    for primitive, operands in (call.args for call in spy.call_args_list):
        plan = make_plan(gpu, primitive, operands)
        yield from plan.launches
        for problem, names in plan.decisions:
            for name in names:
                yield from make_plan(gpu, primitive, operands, {problem: name}).launches


def _backend() -> CudaBackend:
    backend = gt.Device("cuda")._backend
    assert isinstance(backend, CudaBackend)
    return backend


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="for `benchmarks.tune --smoke`")
    arguments = parser.parse_args()
    runtime = _backend().runtime
    runtime.compile_ahead(list(candidates(runtime.gpu, arguments.smoke)))
