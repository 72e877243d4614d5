"""Runs `gputensor`, in this process or in one of its own."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from gputensor.cli.main import main
from gputensor.train import Trainer

CHECKOUT = Path(__file__).parents[2]
TINY = ("--width", 16, "--layers", 1, "--context", 8, "--batch", 4)
_MEASURED = re.compile(rb', "\w+_per_second": [^,]+, "peak_memory_bytes": \d+')


class Result(NamedTuple):
    status: int
    out: str
    err: str


def call(*arguments):
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        status = main(list(map(str, arguments)))
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*arguments):
    result = call(*arguments)
    assert result.status == 0, result.err
    return result.out


def signal_in_step(step):
    def take_step(self, number, windows, plain=Trainer.take_step):
        if number == step:
            signal.raise_signal(signal.SIGINT)
        return plain(self, number, windows)

    return mock.patch.object(Trainer, "take_step", take_step)


def stop_after(step, *arguments):
    """Leave an unfinished run, as Ctrl-C in this step does."""
    with signal_in_step(step):
        assert call(*arguments).status == 130


def refusal(*arguments):
    """The one line that the command fails with, before it has printed anything else."""
    status, out, err = call(*arguments)
    assert status in (1, 2) and out == ""
    assert err.startswith("gputensor: ") and err.count("\n") == 1
    return err


def start(*arguments, before=""):
    """A process that runs the code in `before`, and then `python -m gputensor`."""
    code = f"{before}\nimport runpy\nrunpy.run_module('gputensor', run_name='__main__')"
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(CHECKOUT)]))
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, "GPUTENSOR_DEVICE": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(process):
    out, err = process.communicate(timeout=900)
    return Result(process.returncode, out, err)


def read_log(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def losses_in(path):
    """Each step's loss, and then the validation loss."""
    lines = read_log(path)
    return [*(line["loss"] for line in lines), lines[-1]["val_loss"]]


def contents(folder):
    """Each file's bytes, without the figures of a log that differ from run to run."""
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): _MEASURED.sub(b"", file.read_bytes()) for file in files}


def repeatable(log):
    return [json.loads(_MEASURED.sub(b"", json.dumps(line).encode())) for line in log]
