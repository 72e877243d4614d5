"""GPT-2 124M's training step at batch 16 x 1024 in bf16, counted in a dry run."""

from contextlib import contextmanager

import pytest

import gputensor as gt
from benchmarks.reference_step import build
from gputensor.backends.cuda.audit import serializes_products
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from tests.compile_check import check_compiles, spill_budget

GB = 10**9
MATRIX_INSTRUCTIONS = {"a100": "mma.sync", "h100": "wgmma"}
MATMULS = {"a100": "matmul", "h100": "matmul_persistent"}

# Kernels that go through whole activations, or all the parameters.
STREAMING = ("layer_norm", "layer_norm_backward", "cross_entropy", "gather_rows", "sum_squares")


@contextmanager
def reference_step(gpu, layers=12):
    """Yields the report, the step and its arguments. A dry run refuses any read by the host."""
    with gt.dry_run(gpu) as report:
        yield report, *build(layers)


def test_the_compiled_step_meets_its_targets():
    with reference_step("h100") as (report, step, batch):
        compiled = gt.compile(step)
        for _ in range(2):
            compiled(*batch)
        first_peak = report.peak_bytes
        report.reset()
        compiled(*batch)
        planned = compiled.explain(*batch)

    assert report.graph_replays == 1
    assert report.launches - planned.launches == 3  # two arguments are copied in, the loss out
    assert report.launches <= 400
    assert 30 * GB < report.bytes_moved <= 48 * GB
    assert 6 * 124e6 * 16 * 1024 < report.flops <= 14.5e12
    assert max(first_peak, report.peak_bytes) <= 9 * GB
    assert "def add_bias___gelu_tile(" in planned.source


def test_the_eager_step_meets_its_targets():
    with reference_step("h100") as (report, step, batch):
        step(*batch)
        report.reset()
        step(*batch)

    assert 30 * GB < report.bytes_moved <= 62 * GB
    assert report.peak_bytes <= 12 * GB


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_every_kernel_of_the_compiled_step_passes_the_audit(gpu, monkeypatch):
    launches = []
    with reference_step(gpu, layers=1) as (_, step, batch):
        monkeypatch.setattr(batch[0].device._backend.runtime, "compile_ahead", launches.extend)
        gt.compile(step)(*batch)

    audited = check_compiles(launches, gpu)
    kernels = {found.kernel for _, found in audited}
    assert {"attention", "adam_each_kernel", *STREAMING} <= kernels
    assert {name for name in kernels if name.startswith("matmul")} == {MATMULS[gpu]}
    for launch, found in audited:
        assert found.spill_bytes <= spill_budget(found.kernel), found
        if found.kernel == "matmul_persistent":
            assert found.tma_loads and found.tma_stores, found
            assert found.shared_memory >= 96 * 1024, found  # three stages of the smallest blocks
            assert not serializes_products(launch, KNOWN_GPUS[gpu]), found
        if found.kernel.startswith(("matmul", "attention")):
            assert found.matrix_instruction == MATRIX_INSTRUCTIONS[gpu], found
            assert found.loads_asynchronously, found
            assert found.widest_load == found.widest_store == 16, found
        elif found.kernel in STREAMING or found.kernel.endswith("_each_kernel"):
            assert found.widest_load == 16, found
