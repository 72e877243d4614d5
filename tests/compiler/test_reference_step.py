"""GPT-2 124M's training step at batch 16 x 1024 in bf16, counted in a dry run."""

from contextlib import contextmanager

import pytest

import gputensor as gt
from benchmarks.reference_step import BUDGETS, build, counts
from gputensor.backends.cuda.audit import serializes_products
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from tests.compile_check import check_compiles, spill_budget

GB = 10**9
MATRIX_INSTRUCTIONS = {"a100": "mma.sync", "h100": "wgmma"}
MATMULS = {"a100": {"matmul"}, "h100": {"matmul_persistent", "matmul_grouped"}}

# Kernels that go through whole activations, or all the parameters.
STREAMING = (
    "layer_norm",
    "layer_norm_backward",
    "cross_entropy_long_rows",
    "gather_rows",
    "sum_squares",
)


@contextmanager
def reference_step(gpu, layers=12):
    """Yields the report, the step and its arguments. A dry run refuses any read by the host."""
    with gt.dry_run(gpu) as report:
        yield report, *build(layers)


@pytest.mark.parametrize("mode", BUDGETS)
def test_the_step_keeps_to_its_budgets(mode):
    found = counts(mode)
    assert {name: found[name] for name, most in BUDGETS[mode].items() if found[name] > most} == {}
    assert found["graph replays"] == (mode != "eager")
    # Nothing may go uncounted. The last is the time at the tensor cores' peak.
    assert found["bytes moved"] > 30 * GB
    assert found["arithmetic"] > 6 * 124e6 * 16 * 1024
    assert found["estimated time"] > found["arithmetic"] / 989e12


def test_explain_describes_the_graph():
    with reference_step("h100", layers=2) as (report, step, batch):
        compiled = gt.compile(step)
        for _ in range(2):
            compiled(*batch)
        report.reset()
        compiled(*batch)
        planned = compiled.explain(*batch)

    assert report.launches - planned.launches == 3  # two arguments are copied in, the loss out
    assert planned.estimated_seconds == pytest.approx(report.estimated_seconds, abs=2e-5)
    assert "Estimated time on the GPU, not measured" in str(planned)
    assert "def add_bias___gelu_tile(" in planned.source


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_every_kernel_of_the_compiled_step_passes_the_audit(gpu, monkeypatch):
    launches = []
    with reference_step(gpu, layers=1) as (_, step, batch):
        monkeypatch.setattr(batch[0].device._backend.runtime, "compile_ahead", launches.extend)
        gt.compile(step)(*batch)

    audited = check_compiles(launches, gpu)
    kernels = {found.kernel for _, found in audited}
    assert {"attention", "clip___adam_each_kernel", *STREAMING} <= kernels
    assert {name for name in kernels if name.startswith("matmul")} == MATMULS[gpu]
    for launch, found in audited:
        assert found.spill_bytes <= spill_budget(found.kernel), found
        if found.kernel in MATMULS["h100"]:
            assert found.tma_loads and found.tma_stores, found
            assert found.shared_memory >= 96 * 1024, found  # three stages of the smallest blocks
            assert not serializes_products(launch, KNOWN_GPUS[gpu]), found
        if found.kernel.startswith(("matmul", "attention")):
            assert found.matrix_instruction == MATRIX_INSTRUCTIONS[gpu], found
            assert found.loads_asynchronously, found
            assert found.widest_load == found.widest_store == 16, found
        elif found.kernel in STREAMING or found.kernel.endswith("_each_kernel"):
            assert found.widest_load == 16, found
