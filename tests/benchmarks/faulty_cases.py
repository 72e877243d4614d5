"""Benchmark cases that go wrong in each way, for a worker to load. A figure is its process id."""

import os

import triton
import triton.language as tl

import gputensor as gt
from benchmarks.results import Mean, Result
from tests.benchmarks.helpers import HANG

MEAN = Mean("the mean", 3, 1.0)


@triton.jit
def overrun(x):
    tl.store(x + (1 << 28), 1.0)


def works(name):
    assert gt.tensor([1.0, 2.0]).tolist() == [1, 2]
    yield Result(name, os.getpid(), 1.0, part_of=MEAN)


def raises():
    raise ArithmeticError("the results differ")


def kernel_crashes():
    """Only the clean-up waits for the kernel."""
    gt.launch(overrun, 1, gt.empty(4), writes="x")
    return ()


def on_the_stand_in():
    return "cuda", _named(
        first=lambda: works("first"),
        wrong=raises,
        second=lambda: works("second"),
        crashes=kernel_crashes,
        third=lambda: works("third"),
    )


def dying():
    def halfway():
        yield from works("halfway")
        os.kill(os.getpid(), 9)

    return "cpu", _named(dies=halfway, hangs=lambda: exec(HANG), last=lambda: works("last"))


def unloadable():
    raise ImportError("no torch")


def _named(**cases):
    return {("suite", name): case for name, case in cases.items()}
