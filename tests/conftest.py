import os
import sys
from pathlib import Path

import pytest

from gputensor.core.device import DEVICE_TYPES, Device
from gputensor.core.errors import DeviceError
from tests import unattended

DEVICES = ("cpu", "emulated", "cuda")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=DEVICES,
        help="run only the tests that take a device, and only on this one",
    )
    parser.addoption(
        "--full",
        action="store_true",
        help="try every case, such as each dtype and layout on the emulator, not a sample",
    )
    parser.addoption(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help="end the process of a test that takes longer; under xdist the other tests go on",
    )
    parser.addoption(
        "--progress",
        type=Path,
        metavar="FILE",
        help="print failures at once, and keep their names and the counts in this file",
    )
    parser.addoption(
        "--breadth-first",
        action="store_true",
        help="order the tests so that a run that is cut short has tried some of each",
    )


def pytest_configure(config):
    if limit := config.getoption("--time-limit"):
        config.pluginmanager.register(unattended.TimeLimit(limit))
    if (path := config.getoption("--progress")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(unattended.Progress(config, path.resolve(), limit))


def pytest_collection_modifyitems(config, items):
    if wanted := config.getoption("--device"):
        items[:] = [item for item in items if device_of(item) in wanted]
    if config.getoption("--breadth-first"):
        items[:] = unattended.breadth_first(items)


def device_of(item):
    if item.get_closest_marker("gpu"):
        return "cuda"
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("device") or params.get("kernel_device")


def pytest_runtest_setup(item):
    # With --device cuda a missing GPU must fail: a run of skips would look like a pass.
    demanded = "cuda" in (item.config.getoption("--device") or ())
    if item.get_closest_marker("gpu") and not demanded and DEVICE_TYPES["cuda"].find() is None:
        pytest.skip("needs a GPU")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item):
    """A crashed kernel ends a process's use of the GPU, and must not fail all the later tests."""
    if item.get_closest_marker("gpu") and (backend := Device("cuda")._started):
        try:
            backend.runtime.synchronize()
        except DeviceError as error:
            if hasattr(item.config, "workerinput"):
                item.config.pluginmanager.get_plugin("capturemanager").stop_global_capturing()
                print(f"\n{item.nodeid}: {error}", file=sys.stderr, flush=True)
                os._exit(1)  # xdist names this test, and starts another worker
            pytest.exit(f"{item.nodeid}: {error}", returncode=1)


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def cpu_by_default():
    """A test that takes no device means the same on a machine with a GPU."""
    with Device("cpu"):
        yield


@pytest.fixture(params=["cpu", "emulated", CUDA])
def device(request, cpu_by_default):
    """Each device in turn, as the default."""
    with Device(request.param) as chosen:
        yield chosen


@pytest.fixture(params=["emulated", CUDA])
def kernel_device(request, cpu_by_default):
    """Each device that runs Triton kernels, as the default."""
    with Device(request.param) as chosen:
        yield chosen
