import textwrap
from functools import cache

import numpy as np
import pytest
import triton
import triton.language as tl

import gputensor as gt
from gputensor.compiler import profile as roofline
from gputensor.nn import functional as F
from tests import fake_driver


@triton.jit
def doubling(x_ptr, out_ptr):
    tl.store(out_ptr, 2 * tl.load(x_ptr))


def by_op(profile):
    return {row.op: (row.calls, row.bytes_moved, row.flops) for row in profile.rows}


def test_ops_are_counted_and_only_a_real_device_is_timed(device):
    a, b = gt.ones((8, 16)), gt.ones((16, 32))
    with gt.profile() as profile:
        for _ in range(3):
            result = (a @ b).exp()
    a + a
    assert by_op(profile) == {
        "Matmul": (3, 3 * 4 * (8 * 16 + 16 * 32 + 8 * 32), 3 * 2 * 8 * 16 * 32),
        "Pointwise(exp)": (3, 3 * 4 * 2 * 8 * 32, 0),
    }
    np.testing.assert_allclose(result.numpy(), np.exp(16), rtol=1e-6)
    timed = device != "emulated"
    assert all((row.seconds is not None) == timed for row in profile.rows)
    assert ("not timed" not in repr(profile)) == timed
    assert "Pointwise(exp)" in profile._repr_html_()


def test_the_share_is_of_whichever_limit_binds(monkeypatch):
    cpu = gt.Device("cpu")
    monkeypatch.setattr(roofline, "_bytes_per_second", lambda device: 1e6)
    monkeypatch.setattr(roofline, "_flops_per_second", lambda *_: 1e6)
    monkeypatch.setattr(type(cpu._backend), "timed", lambda self, work: work() or (lambda: 2.0))
    x = gt.ones((100, 100))
    with gt.profile() as profile:
        x @ x, x.exp(), x.exp()
    rows = [(row.op, row.seconds, row.roofline_share) for row in profile.rows]
    assert rows == [("Pointwise(exp)", 4.0, 0.04), ("Matmul", 2.0, 1.0)]


def test_a_full_device_still_gives_its_times(monkeypatch):
    monkeypatch.setitem(roofline._COPIED_BYTES, "cpu", 2**48)
    roofline._bytes_per_second.cache_clear()
    with gt.profile("cpu") as profile:
        gt.ones(3, device="cpu")
    (row,) = profile.rows
    assert row.seconds > 0 and row.roofline_share is None


def test_each_matmul_precision_has_its_own_roofline(monkeypatch):
    monkeypatch.setitem(roofline._MATRIX_SIDE, "cpu", 2)
    monkeypatch.setattr(roofline, "_bytes_per_second", lambda device: 1.0)
    monkeypatch.setattr(roofline, "_best_seconds", lambda *_, times=[1.0, 8.0]: times.pop())
    monkeypatch.setattr(
        roofline, "_flops_per_second", cache(roofline._flops_per_second.__wrapped__)
    )
    seconds = []
    for precision in ("f32", "tf32", "f32"):
        gt.set_matmul_precision(precision)
        seconds.append(roofline.least_seconds(gt.Device("cpu"), gt.f32, 0, 16))
    assert seconds == [8.0, 1.0, 8.0]


def test_the_cpu_counts_the_arithmetic_of_convolutions_and_attention():
    with gt.Device("cpu"):
        x, w, q = (
            gt.ones(s, requires_grad=True) for s in ((2, 4, 9, 9), (6, 2, 3, 3), (1, 2, 5, 8))
        )
        with gt.profile() as profile:
            F.conv2d(x, w, stride=2, groups=2).backward()
            F.scaled_dot_product_attention(q, q, q, is_causal=True).backward()
    convolving, attending = 2 * (2 * 6 * 4 * 4) * (2 * 3 * 3), 2 * (2 * 15) * 8
    assert {row.op: row.flops for row in profile.rows if row.flops} == {
        "Convolution": convolving,
        "TransposedConvolution": convolving,
        "ConvolutionWeightGradient": convolving,
        "Attention": 2 * attending,
        "AttentionBackward": 5 * attending,
    }


def test_a_users_kernel_is_named():
    def double(x):
        out = gt.empty_like(x)
        gt.launch(doubling, 1, x, out, writes="out_ptr")
        return out

    with gt.dry_run("h100"):
        x = gt.ones(1)
        with gt.profile() as profile:
            double(x)
        assert "UserKernel(doubling)" in by_op(profile)
        assert "UserKernel(doubling)" in str(gt.compile(double).explain(x))


def test_a_compiled_step_keeps_its_fusion_and_its_results(device):
    def train(profiled_steps):
        gt.manual_seed(0)
        x, w = gt.randn((4, 8)), gt.randn((8, 8), requires_grad=True)
        optimizer, counts = gt.optim.AdamW([w]), []

        @gt.compile
        def step(x):
            optimizer.step(((x @ w).tanh() * gt.rand((4, 8))).sum().backward())

        for number in range(6):
            if number in profiled_steps:
                with gt.profile() as profile:
                    step(x)
                counts.append(sum(row.calls for row in profile.rows))
            else:
                step(x)
        return w.tolist(), counts, len(step.explain(x)._parts[0].rows)

    weights, counts, planned = train({0, 4})
    assert weights == train(())[0]
    assert all(planned <= count <= planned + 2 for count in counts[1:])


def test_a_dry_run_gives_the_counts():
    with gt.dry_run("h100") as report:
        x = gt.ones((4096, 4096), dtype=gt.bf16)
        report.reset()
        with gt.profile() as profile:
            (x @ x).softmax(-1)
    assert sum(row.bytes_moved for row in profile.rows) == report.bytes_moved
    assert sum(row.flops for row in profile.rows) == report.flops == 2 * 4096**3


def test_it_leaves_no_trace_after_an_error():
    gt.manual_seed(1)
    expected, backend = gt.rand(3).tolist(), gt.Device("cpu")._backend
    gt.manual_seed(1)
    with pytest.raises(gt.DeviceError, match="being profiled"), gt.profile() as profile:
        gt.ones(3).exp()
        with pytest.raises(gt.DeviceError, match="after the `with` block"):
            repr(profile)
        with gt.profile():
            pass
    roofline._bytes_per_second.cache_clear()
    peak = gt.memory_stats().peak_bytes
    assert "Pointwise(exp)" in by_op(profile) and gt.Device("cpu")._backend is backend
    assert gt.memory_stats().peak_bytes == peak and gt.rand(3).tolist() == expected


def test_on_cuda_it_reads_events_and_compiling_is_announced_once(tmp_path):
    code = textwrap.dedent("""
        import logging
        import gputensor as gt
        from gputensor.compiler import profile as roofline

        logging.getLogger("gputensor").setLevel(logging.NOTSET)
        roofline._COPIED_BYTES["cuda"] = 4096
        x = gt.ones(8, device="cuda:1")
        with gt.profile("cuda:1") as profile:
            x.exp(), x.exp()
        (row,) = profile.rows
        print(row.calls, row.seconds, row.roofline_share)
    """)
    for notices in (1, 0):
        result = fake_driver.run("-c", code, env={"TRITON_CACHE_DIR": str(tmp_path)})
        assert result.stdout == f"2 0.002 {64 / 8192}\n", result.stderr
        assert result.stderr.count("compiling GPU kernels") == notices


def test_ops_that_have_run_before_are_seen():
    x = gt.ones(4, device="cpu")
    for _ in range(3):
        with gt.profile("cpu") as profile:
            for _ in range(4):
                x.exp()
        assert [row.calls for row in profile.rows] == [4]
        assert all(x.exp().shape == (4,) for _ in range(3))
