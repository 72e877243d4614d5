"""Tuned choices on disk: a cache beside the compiled kernels, and the tables that ship.

The cache has one small file for each problem. It may be missing, damaged, read-only or shared, and
none of that is an error.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import triton

from gputensor.backends.cuda.gpus import Gpu

VERSION = 1
_LARGEST_FILE = 4096


def recall(gpu: Gpu, problem: str) -> str | None:
    try:
        with path_of(gpu, problem).open("rb") as file:
            entry = json.loads(file.read(_LARGEST_FILE))
    except (OSError, ValueError, RecursionError):
        return None
    match entry:
        case {"version": version, "problem": stored, "choice": str(choice)}:
            return choice if (version, stored) == (VERSION, problem) else None
    return None


def remember(gpu: Gpu, problem: str, choice: str) -> str:
    """The choice to use. If another process has stored one meanwhile, then all use that."""
    path = path_of(gpu, problem)
    draft = path.with_suffix(f".{secrets.token_hex(6)}.tmp")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            entry = {"version": VERSION, "problem": problem, "choice": choice}
            draft.write_text(json.dumps(entry), "utf-8")
            with suppress(OSError):
                os.link(draft, path)  # unlike a rename, this spares an existing file
            if recall(gpu, problem) is None:
                os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    return recall(gpu, problem) or choice


def path_of(gpu: Gpu, problem: str) -> Path:
    key = repr((VERSION, tuple(gpu), triton.__version__, _source_digest(), problem))
    name = hashlib.sha256(key.encode()).hexdigest()[:32]
    return Path(triton.knobs.cache.dir, "gputensor-tuning", f"{name}.json")


@cache
def _source_digest() -> str:
    """Of the kernels, and of the planners that list their candidates."""
    digest, package = hashlib.sha256(), Path(__file__).parents[3]
    for folder in ("triton_kernels", "backends/cuda/planners"):
        for file in sorted((package / folder).glob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


# The choices that were measured for production shapes, and that ship with the package.
#
# `python -m benchmarks.tune` writes a file for the GPU that it runs on. Where there is none, or it
# lacks a problem, planners go by their estimates.

TABLE_VERSION = 1
FOLDER = Path(__file__).parent / "tables"


def file_name(gpu: Gpu) -> str:
    """The best blocks depend on how many multiprocessors they must fill."""
    return f"sm_{gpu.arch}x{gpu.multiprocessors}.json"


@cache
def measured_choices(gpu: Gpu) -> Mapping[str, str]:
    path = FOLDER / file_name(gpu)
    table = json.loads(path.read_text("utf-8")) if path.exists() else {}
    choices: Mapping[str, str] = table["choices"] if table.get("version") == TABLE_VERSION else {}
    return choices


def table_text(choices: Mapping[str, str], measured_on: str) -> str:
    table = {
        "version": TABLE_VERSION,
        "measured_on": measured_on,
        "choices": dict(sorted(choices.items())),
    }
    return json.dumps(table, indent=1) + "\n"
