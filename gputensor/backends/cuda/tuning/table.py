"""The choices that were measured for production shapes, and that ship with the package.

`python -m benchmarks.tune` writes a file for the GPU that it runs on. Where there is none, or it
lacks a problem, planners go by their estimates.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from gputensor.backends.cuda.gpus import Gpu

VERSION = 1
FOLDER = Path(__file__).parent / "tables"


def file_name(gpu: Gpu) -> str:
    """The best blocks depend on how many multiprocessors they must fill."""
    return f"sm_{gpu.arch}x{gpu.multiprocessors}.json"


@cache
def measured_choices(gpu: Gpu) -> Mapping[str, str]:
    path = FOLDER / file_name(gpu)
    table = json.loads(path.read_text("utf-8")) if path.exists() else {}
    choices: Mapping[str, str] = table["choices"] if table.get("version") == VERSION else {}
    return choices


def table_text(choices: Mapping[str, str], measured_on: str) -> str:
    table = {
        "version": VERSION,
        "measured_on": measured_on,
        "choices": dict(sorted(choices.items())),
    }
    return json.dumps(table, indent=1) + "\n"
