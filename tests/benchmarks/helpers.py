import os
import time

from benchmarks.on_gpu import ROOT

ENV = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
}

# Like a hung kernel, this blocks in C, where no signal handler of Python's runs. It holds the GIL.
HANG = (
    "import ctypes, signal; signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); "
    "ctypes.PyDLL(None).sleep(600)"
)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def text_of(path):
    return path.read_text("utf-8") if path.exists() else ""
