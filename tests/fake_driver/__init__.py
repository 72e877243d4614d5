"""Runs the `cuda` device without a GPU: the real CuPy package on a stand-in for the driver.

From a test::

    result = fake_driver.run("-m", "gputensor", "doctor", arch=80, driver="12.2")
    result = fake_driver.run("-c", "import gputensor as gt; print(gt.ones(3))", memory=1 << 20)

From a shell, in the checkout::

    python -m tests.fake_driver [--arch 80] [--driver 12.2] [--memory BYTES] script.py ...
    python -m tests.fake_driver -m pytest --device cuda

Queued work runs only once something waits for it. A launch is decoded from its raw bytes and run
by the emulator's interpreter; the cubin is checked, never executed. Whatever would be an error or
a race on a GPU is a misuse: the call fails, and the process ends with MISUSE_STATUS even if the
error was caught. A capture copies each launch's parameters, and a replay checks their memory again.
Inside the process, `tests.fake_driver.machine.current()` is the machine.
"""

import os
import subprocess
import sys
from pathlib import Path

MISUSE_STATUS = 70
CHECKOUT = Path(__file__).parents[2]


def run(*arguments, env=None, cwd=CHECKOUT, timeout=600, **settings):
    """Run `python *arguments` on the stand-in, and return the CompletedProcess, with text output.

    The arguments start with a script, `-m MODULE` or `-c CODE`. `env` adds variables. The settings:

    - `gpus`: how many (2).
    - `arch`: the architecture of all, or a list with each one's (90).
    - `driver`: the newest CUDA that the driver runs ("13.0").
    - `memory`: each GPU's bytes (80 GiB).
    - `hide`: a list of packages that cannot be imported, such as ["cupy"].
    """
    flags = [
        f"--{name}={value}"
        for name, values in settings.items()
        for value in (values if isinstance(values, list | tuple) else [values])
    ]
    inherited = dict(os.environ)
    for name in ("CUDA_VISIBLE_DEVICES", "GPUTENSOR_DEVICE"):
        inherited.pop(name, None)
    path = os.pathsep.join(filter(None, [inherited.get("PYTHONPATH"), str(CHECKOUT)]))
    return subprocess.run(
        [sys.executable, "-m", "tests.fake_driver", *flags, *map(str, arguments)],
        env={**inherited, "PYTHONPATH": path, **(env or {})},
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
