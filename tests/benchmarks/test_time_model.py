"""The time model, against what was measured on GPUs elsewhere, and as dry runs report it."""

import math

import pytest

import gputensor as gt
from benchmarks.time_model import estimated_seconds, table
from gputensor.backends.cuda.gpus import KNOWN_GPUS, Gpu, speeds_of


def cublas_seconds(m, n, k):
    """A fit to 720 times of cuBLAS on an H100, with a median error of 2.3%."""
    waves = math.ceil(math.ceil(m / 128) * math.ceil(n / 256) / 132)
    return (3.7 + waves * (0.65 * math.ceil(k / 64) + 1.5)) * 1e-6


@pytest.mark.parametrize(
    "sizes", [(16384, 2304, 768), (16384, 768, 3072), (4096, 4096, 4096), (8192, 14336, 4096)]
)
def test_a_large_product_takes_a_little_longer_than_with_cublas(sizes):
    assert 1 < estimated_seconds("h100", *sizes) / cublas_seconds(*sizes) < 1.12


def test_one_tile_too_many_costs_a_wave():
    full, over = (estimated_seconds("h100", rows, 1024, 1024) for rows in (33 * 128, 34 * 128))
    assert over > 1.2 * full


def test_the_comparison_gives_estimate_over_measured_for_each_band():
    seconds = estimated_seconds("h100", 4096, 4096, 4096)
    rows = list(table("h100", [(4096, 4096, 4096, seconds * 2)] * 3))
    assert rows[2:] == ["| 0.1 to 1 ms | 3 | 0.50 | 0.50 to 0.50 |"]


@pytest.mark.parametrize(("gpu", "bandwidth"), [("h100", 3.35e12), ("l4", 0.3e12)])
def test_a_large_map_runs_near_the_memorys_bandwidth(gpu, bandwidth):
    with gt.dry_run(gpu) as report:
        x = gt.ones(2**28)
        report.reset()
        x + 1
    assert 0.8 * bandwidth < report.bytes_moved / report.estimated_seconds < 0.9 * bandwidth
    assert sum(report.estimated_seconds_by_kernel.values()) == report.estimated_seconds


def test_a_small_launch_costs_microseconds():
    with gt.dry_run("h100") as report:
        gt.ones(4)
    assert 2e-6 < report.estimated_seconds < 5e-6


@pytest.mark.parametrize(
    ("gpu", "known"),
    [
        (Gpu("NVIDIA H200", 90, 132, 0), "h200"),
        (Gpu("NVIDIA H100 80GB HBM3", 90, 132, 0), "h100"),
        (Gpu("NVIDIA L40S", 89, 142, 0), "rtx4090"),
    ],
)
def test_a_real_gpu_gets_the_speeds_of_the_most_similar(gpu, known):
    assert speeds_of(gpu) == speeds_of(KNOWN_GPUS[known])
