import argparse
import atexit
import logging
import os
import runpy
import sys

from tests.fake_driver import MISUSE_STATUS, libcuda
from tests.fake_driver.machine import Machine, set_current


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m tests.fake_driver", description="Run Python on a stand-in for the CUDA driver."
    )
    parser.add_argument("--gpus", type=int, default=2)
    parser.add_argument("--arch", type=int, action="append", help="once, or once for each GPU")
    parser.add_argument("--driver", default="13.0", help="the newest CUDA that the driver runs")
    parser.add_argument("--memory", type=int, default=80 << 30, help="each GPU's bytes")
    parser.add_argument("--hide", action="append", default=[], metavar="PACKAGE")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER)
    parser.add_argument("-c", dest="code", nargs=argparse.REMAINDER)
    parser.add_argument("script", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not (options.module or options.code or options.script):
        parser.error("give a script, -m MODULE or -c CODE")
    return options


def install(options):
    archs = options.arch or [90]
    archs = archs if len(archs) > 1 else archs * options.gpus
    machine = Machine(archs, options.driver, options.memory)
    set_current(machine)
    atexit.register(finish, machine)  # the first to be registered runs last
    sys.modules.update(dict.fromkeys(options.hide))
    libcuda.install(machine)
    if "cupy" not in options.hide:
        from tests.fake_driver import cudart

        cudart.install(machine)
    if not {"cupy", "triton"} & set(options.hide):
        from tests.fake_driver import kernels

        kernels.install(machine)


def finish(machine):
    if machine.forked:
        return
    machine.queue.drain()
    if machine.misuses:
        print(*(f"misuse of CUDA: {text}" for text in machine.misuses), sep="\n", file=sys.stderr)
        sys.stdout.flush()
        os._exit(MISUSE_STATUS)


def main():
    options = parse_arguments()
    install(options)
    # What a test sees on stderr must not depend on whether the kernel cache is warm.
    logging.getLogger("gputensor").setLevel(logging.ERROR)
    if options.module:
        sys.argv = options.module
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif options.code:
        sys.argv = ["-c", *options.code[1:]]
        exec(options.code[0], {"__name__": "__main__"})
    else:
        sys.argv = options.script
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


main()
