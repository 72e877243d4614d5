import copy
import pickle
import threading

import numpy as np
import pytest

import gputensor as gt
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.nn import functional as F
from gputensor.ops.generator import default_generator
from tests.backends.cuda.recording import recording


@pytest.fixture
def report():
    with gt.dry_run("h100") as report:
        yield report


def counted(report, function):
    report.reset()
    function()
    return report.launches, report.bytes_moved, report.flops


@pytest.mark.parametrize("gpu", KNOWN_GPUS)
def test_each_gpu_counts_a_product_and_reports_what_does_not_fit(gpu):
    n = 2**19
    with gt.dry_run(gpu) as report:
        x = gt.ones((n, n), dtype=gt.f16)
        assert counted(report, lambda: x @ x.T) == (1, 2 * 2 * n * n, 2 * n**3)
    described = KNOWN_GPUS[gpu].arch in (90, 100)
    descriptors = 3 * 128 * KNOWN_GPUS[gpu].multiprocessors * described
    assert report.peak_bytes == 2 * 2 * n * n + descriptors > report.capacity_bytes > 2**33
    assert report.kernels == {"matmul_persistent" if described else "matmul": 1}
    assert "EXCEEDS" in repr(report)


def test_an_unknown_gpu_is_refused_with_the_known_ones():
    with pytest.raises(gt.DeviceError, match=r"'h1000' is not a known GPU; use t4, .*h100"):
        gt.dry_run("h1000").__enter__()


def test_every_way_of_naming_the_gpu_means_the_stand_in():
    outside = gt.Device("cuda")
    with gt.dry_run("t4"):
        dry = gt.default_device()
        for name in ("cuda", "cuda:0", outside, str(dry), copy.deepcopy(dry)):
            assert gt.zeros(1, device=name).device is dry
        assert (dry.type, dry.index) == ("cuda", 0)
        assert dry == "cuda" and dry == "cuda:0" and dry != "cpu"
        with gt.Device("cpu"), outside:
            assert gt.default_device() is dry
        assert gt.ones(2, device="cpu").sum().item() == 2
        with pytest.raises(gt.DeviceError, match="a dry run has one GPU"):
            gt.zeros(1, device="cuda:1")
    assert gt.Device("cuda") is outside
    assert gt.default_device() == "cpu"


def test_the_stand_in_reaches_no_other_thread_even_as_the_chosen_default():
    seen = []
    with gt.dry_run("t4"):
        gt.set_default_device("cuda")
        thread = threading.Thread(target=lambda: seen.append(gt.default_device()))
        thread.start()
        thread.join()
        assert seen[0] is not gt.default_device()


@pytest.mark.parametrize("read", [float, bool, np.asarray, pickle.dumps, lambda x: x.to("cpu")])
def test_values_cannot_be_read(report, read):
    with pytest.raises(gt.MetaTensorError, match=r"gt.dry_run\('h100'\) has no values"):
        read(gt.tensor(1.0))


def test_waiting_is_allowed_after_ops_that_may_fault(report):
    gt.ones(4)[gt.tensor([9])]
    gt.synchronize("cuda")
    gt.empty_cache("cuda")
    assert "gather_rows" in report.kernels


def test_after_the_block_its_tensors_are_refused_and_nothing_else_has_changed():
    gt.manual_seed(0)
    expected = gt.rand(3).numpy()
    gt.manual_seed(0)
    with gt.dry_run("h100") as report:
        x = gt.rand(3)
    final = repr(report)
    with pytest.raises(gt.DeviceError, match="which has ended"):
        x + 1.0
    with pytest.raises(gt.DeviceError, match=r"dry h100"):
        x + gt.ones(3)
    with gt.dry_run("h100"), pytest.raises(gt.DeviceError):
        x + gt.ones(3)
    with pytest.raises(gt.MetaTensorError):
        x.numpy()
    assert repr(report) == final
    np.testing.assert_array_equal(gt.rand(3).numpy(), expected)
    pickle.dumps(default_generator)


def test_the_peak_starts_again_from_what_is_held(report):
    kept = gt.ones(1000)
    gt.ones(5000)
    assert report.peak_bytes == 24_000
    report.reset()
    assert (report.peak_bytes, report.launches, report.kernels) == (4000, 0, {})
    assert gt.memory_stats().allocated_bytes == 4 * kept.shape[0]


def test_elements_count_once_for_reading_and_once_for_writing(report):
    x, y, row = gt.ones((100, 64)), gt.ones((100, 64)), gt.ones(64)
    size = 4 * 100 * 64
    assert counted(report, lambda: x + y) == (1, 3 * size, 0)
    assert counted(report, lambda: x * x) == (1, 2 * size, 0)
    assert counted(report, lambda: x.add_(y)) == (1, 3 * size, 0)
    assert counted(report, lambda: x + row) == (1, 2 * size + 4 * 64, 0)
    assert counted(report, lambda: x[::2].exp()) == (1, size, 0)
    assert counted(report, lambda: x.T) == (0, 0, 0)


def test_a_gather_and_a_scatter_count_the_rows_that_they_touch(report):
    table, rows, source = gt.ones((10**6, 1024)), gt.arange(8), gt.ones((8, 1024))
    for function in (lambda: table[rows], lambda: table.__setitem__(rows, source)):
        assert counted(report, function)[1] == pytest.approx(2 * 4 * 8 * 1024, rel=0.02)


def test_workspaces_count_and_split_products_count_their_flops_once(report):
    a, b, vector = gt.ones((64, 2**16)), gt.ones((2**16, 64)), gt.ones(2**16)
    launches, moved, flops = counted(report, lambda: a @ b)
    workspace = report.peak_bytes - 4 * (129 * 2**16 + 64 * 64)
    assert (launches, flops) == (2, 2 * 64 * 64 * 2**16)
    assert workspace > 0
    assert moved == 4 * (128 * 2**16 + 64 * 64) + 2 * workspace
    assert counted(report, lambda: a @ vector)[2] == 2 * 64 * 2**16


def test_attention_counts_the_tiles_that_it_computes(report):
    q = gt.ones((2, 4, 4096, 64), dtype=gt.bf16).requires_grad_()
    product = 2 * 2 * 4 * 4096 * 4096 * 64

    def flops(causal):
        attend = F.scaled_dot_product_attention
        return counted(report, lambda: attend(q, q, q, is_causal=causal).sum().backward())[2]

    # Two products forward, and backward five and the two that are computed twice.
    assert flops(False) == 9 * product
    assert 0.5 < flops(True) / flops(False) < 0.52


def test_a_graph_counts_when_it_is_replayed(report):
    x = gt.ones((64, 64))
    with recording() as recorded:
        eager = counted(report, lambda: (x @ x).softmax(-1))
    prepared, places, scratch = recorded.prepare()
    assert counted(report, lambda: prepared.capture(places, scratch)) == (0, 0, 0)
    assert counted(report, prepared.capture(places, scratch)) == eager
    assert report.graph_replays == 1
    assert sum(each.bytes_moved for call in prepared.summaries() for each in call) == eager[1]
