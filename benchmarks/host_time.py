"""The host's time for warm small ops, and for the import, beside PyTorch's on the CPU."""

import compileall
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# The clock is the thread's own CPU time, which leaves out what other processes take.
REPEATS = 31
SECONDS_PER_REPEAT = 0.001
CHAIN = 100

# The same text runs in both frameworks. a and b are leaves of 8 elements, and m one of 8 x 8.
OPS = {
    "add": "a + b",
    "mul": "a * b",
    "add, broadcasting": "m + a",
    "exp": "a.exp()",
    "relu": "a.relu()",
    "mul by a scalar": "a * 2.0",
    "add in place": "inner.add_(b)",
    "add in place, no node": "constant.add_(constant)",
    "sum": "m.sum()",
    "sum of rows": "m.sum(1)",
    "matmul": "m @ m",
    "softmax": "m.softmax(-1)",
    "reshape": "m.reshape(64)",
    "transpose": "m.transpose(0, 1)",
    "m[0]": "m[0]",
    "m[:, 2:6]": "m[:, 2:6]",
}
_CHECKOUT = Path(__file__).parents[1]
_VIEWS = ("reshape", "transpose", "m[0]", "m[:, 2:6]")
_BACKWARD = f"backward, for each of {CHAIN} nodes"

Figures = dict[str, dict[str, float]]


def _operands(tensor: Any, requires_grad: bool) -> dict[str, Any]:
    random = np.random.default_rng(0)
    a, b, m = (
        tensor(random.standard_normal(shape, np.float32), requires_grad=requires_grad)
        for shape in (8, 8, (8, 8))
    )
    chain = a
    for _ in range(CHAIN // 2):
        chain = (chain * b).tanh()
    return {"a": a, "b": b, "m": m, "chain": chain, "seed": tensor(np.ones(8, np.float32))}


def _timer(code: str, names: dict[str, Any]) -> timeit.Timer:
    return timeit.Timer(
        code, "inner, constant = a * 1.0, a.detach() * 0.0", time.thread_time, names
    )


def _compare(ours: timeit.Timer, theirs: timeit.Timer, per_call: int = 1) -> dict[str, float]:
    timers = ours, theirs
    calls = [1 + int(SECONDS_PER_REPEAT / min(timer.repeat(3, 10)) * 10) for timer in timers]
    repeats = [
        [timer.timeit(count) / count for timer, count in zip(timers, calls)] for _ in range(REPEATS)
    ]
    mine, peer = (statistics.median(times) * 1e6 / per_call for times in zip(*repeats))
    return {"gputensor_us": mine, "pytorch_us": peer, "time_ratio": mine / peer}


def cpu_times() -> Figures:
    """Each op with its graph node, against the same op in PyTorch. Results are checked first."""
    import torch

    import gputensor as gt

    with gt.Device("cpu"):
        ours, theirs = _operands(gt.tensor, True), _operands(torch.tensor, True)
    figures = {}
    for name, code in OPS.items():
        got, expected = (
            eval(code, {**names, "inner": names["a"] * 1.0, "constant": names["a"].detach() * 1.0})
            for names in (ours, theirs)
        )
        np.testing.assert_allclose(got.numpy(), expected.detach(), 1e-4, 1e-5, err_msg=name)
        figures[name] = _compare(_timer(code, ours), _timer(code, theirs))
    code = "(_ := chain.backward(seed, retain_graph=True))"
    got, _ = (eval(code, names) for names in (ours, theirs))
    np.testing.assert_allclose(got[ours["b"]].numpy(), theirs["b"].grad, 1e-3, 1e-6)
    figures[_BACKWARD] = _compare(_timer(code, ours), _timer(code, theirs), CHAIN)
    return figures


def stubbed_times() -> Figures:
    """`launch_times` with C no-ops in the driver's place. It is no measurement of a GPU."""
    command = [sys.executable, "-m", "tests.fake_driver.stubbed"]
    figures: Figures = json.loads(subprocess.check_output(command, cwd=_CHECKOUT, text=True))
    return figures


def launch_times(count_launches: Callable[[], int]) -> Figures:
    """Each op that launches a kernel on `cuda`, against PyTorch's add of 8 elements on the CPU."""
    import torch

    import gputensor as gt

    with gt.Device("cuda"):
        constants, leaves = _operands(gt.tensor, False), _operands(gt.tensor, True)
    peer, peer_with_node = (_timer("a + b", _operands(torch.tensor, w)) for w in (False, True))
    rows = {name: (_timer(code, constants), peer) for name, code in OPS.items()}
    for name in (*_VIEWS, "add in place, no node"):  # here no op but the last has a node
        del rows[name]
    rows["add, with its node"] = _timer("a + b", leaves), peer_with_node
    figures = {}
    for name, (ours, theirs) in rows.items():
        before = count_launches()
        ours.timeit(100)
        if count_launches() - before < 100:
            raise RuntimeError(f"{name} did not reach the driver")
        figures[name] = _compare(ours, theirs)
    return figures


def import_times(repeats: int = 3) -> Figures:
    """A whole process that only imports, less one that does nothing."""
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, as PyTorch does here. A checkout may not.
        shutil.copytree(_CHECKOUT / "gputensor", Path(folder, "gputensor"))
        compileall.compile_dir(folder, quiet=1)

        def seconds(code: str) -> float:
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)
            return time.perf_counter() - start

        codes = "import gputensor", "import torch", "pass"
        runs = [[*map(seconds, codes)] for _ in range(repeats)]
    ours, theirs, bare = (statistics.median(times) * 1e6 for times in zip(*runs))
    ours, theirs = ours - bare, theirs - bare
    return {"import": {"gputensor_us": ours, "pytorch_us": theirs, "time_ratio": ours / theirs}}
