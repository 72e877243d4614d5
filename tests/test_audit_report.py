"""The production kernels meet the targets in benchmarks/audit_targets.py."""

import json

import pytest

from benchmarks import audit as report
from benchmarks.audit_targets import misses
from benchmarks.production import WORKLOADS
from gputensor.backends.cuda.audit import Audit, resident_warps
from gputensor.backends.cuda.gpus import KB, KNOWN_GPUS

H100 = KNOWN_GPUS["h100"]
GOOD = Audit("attention", 128, 0, 64 * KB, 16, 16, "wgmma", True, False, False, False)


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_production_kernels_meet_their_targets(workload, gpu):
    results = report.findings(gpu, [workload])
    assert any(finding.found.matrix_instruction for finding in results)
    missed = [finding for finding in results if finding.misses]
    assert not missed, report.table(missed)


@pytest.mark.parametrize(
    ("change", "miss"),
    [
        ({"spill_bytes": 4}, "spills more than 0 bytes"),
        ({"widest_load": 8}, "loads narrower than 16 bytes"),
        ({"widest_store": 2}, "stores narrower than 16 bytes"),
        ({"matrix_instruction": "mma.sync"}, "no wgmma"),
        ({"uses_cp_async": False}, "no asynchronous loads"),
        ({"has_float_atomics": True}, "has float atomics"),
        ({"shared_memory": 200 * KB}, "fewer than 8 resident warps"),
        ({"kernel": "new"}, "has no target"),
    ],
)
def test_a_worse_kernel_misses(change, miss):
    found = GOOD._replace(**change)
    assert misses(found, 1000, resident_warps(found, 4, H100), H100) == [miss]


@pytest.mark.parametrize(
    ("gpu", "registers", "shared", "warps", "resident"),
    [
        ("h100", 32, 0, 4, 64),
        ("h100", 33, 0, 4, 48),
        ("h100", 65, 0, 16, 16),
        ("h100", 168, 64 * KB, 4, 12),
        ("h100", 32, 113 * KB, 4, 8),
        ("h100", 32, 113 * KB + 1, 4, 4),
        ("h100", 16, 0, 1, 32),
        ("a10", 16, 0, 1, 16),
        ("l4", 16, 0, 8, 48),
        ("t4", 16, 32 * KB, 4, 8),
    ],
)
def test_resident_warps(gpu, registers, shared, warps, resident):
    found = GOOD._replace(registers=registers, shared_memory=shared)
    assert resident_warps(found, warps, KNOWN_GPUS[gpu]) == resident


def test_the_command_prints_writes_and_fails(tmp_path, capsys, monkeypatch):
    file = tmp_path / "audit.json"
    arguments = ["--gpu", "h100", "--workload", "smollm2-decoding", "--json", str(file)]
    assert report.main(arguments) == 0
    printed, kernels = capsys.readouterr().out, json.loads(file.read_text())["kernels"]
    assert {"matvec", "merge_splits"} <= {kernel["kernel"] for kernel in kernels}
    assert all(f"\n{k['kernel']} " in printed and 0 < k["occupancy"] <= 1 for k in kernels)

    monkeypatch.setattr("benchmarks.audit_targets._SPILL_BUDGETS", {"matvec": -1})
    assert report.main(arguments) == 1
    assert "spills more than -1 bytes" in capsys.readouterr().out
