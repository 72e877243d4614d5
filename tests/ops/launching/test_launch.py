"""gt.launch: its arguments, its place in the graph, and kernels from a notebook."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import triton
import triton.language as tl

import gputensor as gt
from tests import fake_driver


@triton.jit
def scale(x, out, factor, n, BLOCK: tl.constexpr = 8):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n, 0) * factor, at < n)


def scaled(x, factor):
    out = gt.empty_like(x)
    gt.launch(scale, triton.cdiv(x.numel(), 8), x, out, factor, x.numel(), writes="out")
    return out


@pytest.fixture
def emulated():
    with gt.Device("emulated"):
        yield


def check_example_output(printed):
    assert "finite differences: True" in printed and "the slope is 3.0" in printed
    assert "kernel softsign_kernel" in printed and "offset 7 of `y_ptr`" in printed
    assert re.search(r"custom_kernel.py:\d+: tl.store\(y_ptr", printed)


def test_the_example(pytestconfig, capsys):
    runpy.run_path(pytestconfig.rootpath / "examples/custom_kernel.py")["main"]()
    check_example_output(capsys.readouterr().out)


def test_the_example_and_users_kernels_on_the_stand_in_driver():
    result = fake_driver.run("examples/custom_kernel.py")
    assert result.returncode == 0, result.stderr
    check_example_output(result.stdout)
    chosen = "grid or run_time_value"
    result = fake_driver.run(
        "-m", "pytest", "-q", "--device=cuda", "tests/ops/launching", "-k", chosen
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("n", [0, 1, 16, 19])
@pytest.mark.parametrize("factor", [1, 2.5, np.float32(-3), 2**33])
def test_sizes_and_scalars(kernel_device, n, factor):
    x = np.arange(n + 1, dtype=np.float32)
    assert scaled(gt.tensor(x)[1:], factor).tolist() == (x[1:] * np.float32(factor)).tolist()


def test_an_annotation_keeps_a_floats_precision(kernel_device):
    @triton.jit
    def put(out, narrow, wide: tl.float64):
        tl.store(out, narrow)
        tl.store(out + 1, wide)

    out = gt.empty(2, dtype=gt.f64)
    gt.launch(put, 1, out, 0.1, wide=0.1, writes="out")
    assert out.tolist() == [float(np.float32(0.1)), 0.1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kernel": scale.fn}, gt.KindError, "needs a @triton.jit function"),
        ({"grid": (1, 2**16)}, gt.ArgumentError, "a grid has one to three sizes"),
        ({"grid": -1}, gt.ArgumentError, "a grid has one to three sizes"),
        ({"grid": 0.5}, gt.KindError, "grid must be an int"),
        ({"num_warps": 3}, gt.ArgumentError, "num_warps must be one of"),
        ({"writes": "y"}, gt.KindError, r"names of its parameters \(x, out, .*not 'y'"),
        ({"writes": "n"}, gt.KindError, "names no tensor"),
        ({"size": 4}, gt.KindError, "unexpected keyword argument 'size'"),
        ({"x": np.ones(4)}, gt.KindError, "`x` must be a tensor.*gt.asarray"),
        ({"x": lambda: gt.ones(8)[::2]}, gt.ShapeError, "`x` is not contiguous"),
        ({"x": lambda: gt.ones(4).cpu()}, gt.DeviceError, "cpu"),
        ({"x": lambda: gt.phantom(4)}, gt.MetaTensorError, "meta"),
        ({"x": lambda: gt.ones(3)}, gt.DeviceError, r"(?s)scale.*load at .* 3 of `x`.*tl.load"),
        ({"BLOCK": lambda: gt.ones(1)}, gt.KindError, "the constexpr `BLOCK`"),
        ({"out": lambda: gt.ones(4, requires_grad=True)}, gt.AutogradError, "a leaf"),
    ],
)
def test_mistakes(emulated, change, error, message):
    given = {"x": gt.ones(4), "out": gt.empty(4), "factor": 2.0, "n": 4, "writes": "out"}
    given |= {k: v() if callable(v) and k != "kernel" else v for k, v in change.items()}
    with pytest.raises(error, match=message):
        gt.launch(given.pop("kernel", scale), given.pop("grid", 1), **given)


def test_the_cpu_points_to_the_emulator():
    with pytest.raises(gt.DeviceError, match='"emulated"'):
        scaled(gt.ones(4), 2.0)


def test_a_bare_launch_never_loses_a_gradient(emulated):
    w = gt.ones(4, requires_grad=True)
    with pytest.raises(gt.AutogradError, match="launch of scale has no gradient"):
        (scaled(w, 2.0) + w).backward()

    constant = gt.ones(4)
    product = w * constant
    gt.launch(scale, 1, gt.ones(4), constant, 2.0, 4, writes="out")
    with pytest.raises(gt.AutogradError, match="written in place"):
        product.backward()


def test_compiled_work_keeps_its_order_around_partial_writes(kernel_device):
    def f(x):
        first, second = x + 1, x + 1
        before = first * 2
        gt.launch(scale, 1, x, first, 10.0, 3, writes="out")
        gt.launch(scale, 1, second, x[2:], -1.0, 2, writes="out")
        return before + first + second + x + scaled(x, 2.0) * scaled(x, 3.0)

    compiled, x, twin = gt.compile(f), gt.arange(5.0), gt.arange(5.0)
    for _ in range(5):
        assert compiled(x).tolist() == f(twin).tolist()
        assert x.tolist() == twin.tolist()


def test_a_dry_run_counts_it():
    with gt.dry_run("h100") as report:
        x = gt.empty(10**6)
        report.reset()
        scaled(x, 2.0)
    assert (report.launches, report.bytes_moved) == (1, 8 * 10**6)


NOTEBOOK = """
import triton, triton.language as tl, gputensor as gt
gt.set_default_device("emulated")
STEP = tl.constexpr(1)
@triton.jit
def helper(v):
    return v + STEP
@triton.jit
def kernel(x, out):
    tl.store(out, helper(tl.load(x)))
def forward(x):
    out = gt.empty_like(x)
    gt.launch(kernel, 1, x, out, writes="out")
    return out, ()
op = gt.custom_op(forward, lambda grad: grad)
compiled = gt.compile(lambda x: op(x))
def show():
    print("values", *{f(gt.ones(1)).item() for f in (op, compiled, compiled, compiled)})
show()
---
STEP = tl.constexpr(2)
show()
---
@triton.jit
def helper(v):
    return v + 10 * STEP
show()
---
@triton.jit
def kernel(x, out):
    tl.store(out, -helper(tl.load(x)))
show()
---
@triton.jit
def kernel(x, out):
    tl.store(out, tl.load(x + 1))
show()
"""


def test_kernels_from_notebook_cells_that_are_run_again(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    program = (
        "import sys, IPython; shell = IPython.InteractiveShell.instance(colors='nocolor')\n"
        "for cell in sys.argv[1].split('---'): shell.run_cell(cell, store_history=True)"
    )
    command = [sys.executable, "-c", program, NOTEBOOK]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    values = [line for line in printed.splitlines() if line.startswith("values")]
    assert values == [f"values {value:.1f}" for value in (2, 3, 21, -21)]
    assert "offset 1 of `x`" in printed and ": tl.store(out, tl.load(x + 1))" in printed


def test_a_changed_helper_gives_other_machine_code(kernel_device, monkeypatch):
    """The emulator reads the new helper by itself, so it cannot show a stale cubin."""
    from gputensor.backends.cuda.compiling import compiler

    known = set(compiler._compiled)
    for value in (12345.0, 54321.0):
        monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(value))
        out = gt.empty(1)
        gt.launch(put_offset, 1, out, writes="out")
        (new,) = set(compiler._compiled) - known
        known.add(new)
        assert out.item() == value
        assert str(np.float32(value).view(np.int32)) in compiler._compiled[new].ptx


OFFSET = tl.constexpr(0.0)


@triton.jit
def offset():
    return OFFSET


@triton.jit
def put_offset(out):
    tl.store(out, offset())


def test_empty_tensors(device):
    x = gt.empty((2, 3), dtype=gt.i16)
    like = gt.empty_like(x.T)
    assert (like.shape, like.dtype, like.device, like.stride()) == ((3, 2), gt.i16, device, (2, 1))
    assert gt.empty(3, requires_grad=True).requires_grad and gt.empty_like(gt.phantom(2)).is_meta
    assert gt.empty(2, 3).shape == (2, 3)
    with pytest.raises(gt.Error, match="empty"):
        gt.empty(2, 0.5)
