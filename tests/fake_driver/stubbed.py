"""The stand-in with C no-ops for the calls that a warm op makes, so that the host can be timed.

CuPy, its pool, compilation and the launcher stay real. No kernel runs. It needs a C compiler.
Run as a module, it prints the benchmark's figures as JSON.
"""

import ctypes
import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.host_time import launch_times
from tests.fake_driver import libcuda
from tests.fake_driver.machine import Machine, set_current

_SOURCE = """
void *context;
long launches;
int launch(void) { launches++; return 0; }
int get_context(void **answer) { *answer = context; return 0; }
int get_device(void) { return 0; }
"""


def install():
    """Make `cuda` one sm_90 GPU, for one thread. Gives the live count of launches, a c_long."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "stubs.so"))
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        stubs = ctypes.CDLL(path)
    machine = Machine([90], "13.0", 1 << 30)
    set_current(machine)
    libcuda.install(machine)
    driver = ctypes.CDLL("libcuda.so.1")
    select = driver.cuCtxSetCurrent

    def set_context(handle):
        ctypes.c_void_p.in_dll(stubs, "context").value = handle
        return select(handle)

    driver.cuCtxSetCurrent = type(select)(set_context)
    driver.cuCtxGetCurrent, driver.cuLaunchKernel = stubs.get_context, stubs.launch
    libcuda._replace_bindings(driver)

    from tests.fake_driver import cudart

    stand_in = cudart.Runtime(machine)
    for name in vars(cudart.Runtime):
        if not name.startswith("_"):
            cudart._replace(machine, name, getattr(stand_in, name))
    capsules, python = cudart.runtime.__pyx_capi__, cudart._python
    signature = python.PyCapsule_GetName(ctypes.py_object(capsules["getDevice"]))
    python.Py_IncRef(ctypes.py_object(signature))  # the capsule holds a bare pointer
    capsules["getDevice"] = python.PyCapsule_New(stubs.get_device, signature, None)

    from tests.fake_driver import kernels  # which imports CuPy

    unwatched = kernels.cupy_runtime.make_launcher
    kernels.install(machine)
    kernels.cupy_runtime.make_launcher = unwatched
    return ctypes.c_long.in_dll(stubs, "launches")


if __name__ == "__main__":
    launches = install()
    print(json.dumps(launch_times(lambda: launches.value)))
