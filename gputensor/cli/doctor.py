"""`gputensor doctor`: what is installed, which devices work, and how to mend the rest."""

import argparse
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata

import numpy as np

from gputensor.backends.cuda.driver import NoGpuError, find_driver
from gputensor.backends.cuda.startup import (
    TRITON,
    check_triton,
    cupy_packages,
    first_usable_gpu,
    is_installed,
)
from gputensor.core.device import Device, default_device, usable_device
from gputensor.core.dispatch import dispatch, download, upload
from gputensor.core.dtypes import f32
from gputensor.core.errors import DeviceError, Error
from gputensor.core.primitives import Matmul, Softmax
from gputensor.core.tensor import empty
from gputensor.version import __version__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Show the versions, the GPUs and the default device, check kernels on each device, and "
        "say how to fix what is wrong. The exit status is 1 if anything is."
    )


def run(arguments: argparse.Namespace) -> int:
    problems: list[str] = []
    _show_versions()
    _check(Device("cpu"), problems)
    gpus = _show_gpus(problems)
    for gpu in gpus:
        _check(gpu, problems)
    if not gpus:
        if is_installed(TRITON):
            _check(Device("emulated"), problems)
        else:
            _show("emulated", f"not available; `pip install {TRITON}` adds it")
    with _attempt("default", problems):
        _show("default", _default_and_reason())
    print()
    for problem in dict.fromkeys(problems):
        print(f"Problem: {problem}")
    if not problems:
        print("No problems found.")
    return 1 if problems else 0


def _show(label: str, text: str) -> None:
    print(f"{label:<10} {text}", flush=True)


@contextmanager
def _attempt(label: str, problems: list[str]) -> Iterator[None]:
    """Note whatever goes wrong, and carry on: one fault must not hide the next."""
    try:
        yield
    except Exception as error:
        _show(label, "FAILED")
        problems.append(str(error) if isinstance(error, Error) else f"{label}: {error!r}")


def _show_versions() -> None:
    _show("gputensor", __version__)
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("NumPy", np.__version__)
    triton = next(iter(metadata.distributions(name="triton")), None)
    _show("Triton", triton.version if triton and is_installed(TRITON) else "not installed")
    cupy = ", ".join(f"{version} ({name})" for name, version in cupy_packages().items())
    _show("CuPy", cupy or "not installed")


def _show_gpus(problems: list[str]) -> list[Device]:
    gpus = []
    with _attempt("driver", problems):
        try:
            driver = find_driver()
        except NoGpuError as reason:
            _show("GPU", f"none: {reason}")
            return []
        _show("driver", f"runs CUDA up to {driver.version}")
        for index in range(driver.gpu_count):
            gpu, gibibytes = driver.describe(index), driver.memory_bytes(index) / 2**30
            facts = f"sm_{gpu.arch}, {gpu.multiprocessors} multiprocessors, {gibibytes:.0f} GiB"
            _show(f"GPU {index}", f"{gpu.name}, {facts}")
            with suppress(DeviceError):  # the check of this GPU reports it
                _show(f"ptxas {index}", _assembler(gpu.arch, driver.version.major))
            gpus.append(Device(f"cuda:{index}"))
    return gpus


def _assembler(arch: int, driver_major: int) -> str:
    check_triton()
    from gputensor.backends.cuda.compiling.ptxas import WGMMA_ARCH, choose_ptxas

    ptxas = choose_ptxas(arch, driver_major)
    text = f"{ptxas.version}, {ptxas.path}"
    if arch == WGMMA_ARCH and ptxas.miscompiles_wgmma:
        return f"{text}; it miscompiles some wgmma kernels, so each is checked before it runs"
    return text


def _check(device: Device, problems: list[str]) -> None:
    """A half-precision matmul needs tensor cores and shared memory, and a softmax follows it."""
    a, b = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 128, 128)).astype(np.float16)
    weights = np.exp(a.astype(np.float64) @ b.astype(np.float64))
    expected = weights / weights.sum(-1, keepdims=True)
    with _attempt(str(device), problems):
        product, result = (empty(a.shape, f32, usable_device(device)) for _ in range(2))
        dispatch(Matmul(allow_tf32=False), [upload(a, device), upload(b, device)], [product])
        dispatch(Softmax(log=False), [product], [result])
        if not np.allclose(download(result), expected, rtol=1e-3, atol=0):
            raise DeviceError(
                f"{device} gave a wrong result; do not use it, and report this output"
            )
        _show(str(device), "ok: a matmul and a softmax gave the right result")


def _default_and_reason() -> str:
    if os.environ.get("GPUTENSOR_DEVICE", "").strip():
        return f"{usable_device(default_device())}, because GPUTENSOR_DEVICE names it"
    try:
        return f"cuda:{first_usable_gpu()}, the first usable GPU"
    except NoGpuError:
        return "cpu, because there is no GPU"
    except DeviceError:
        return "cpu, because no GPU is usable"
