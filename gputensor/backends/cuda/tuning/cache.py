"""Keeps tuned choices beside the compiled kernels, one small file for each problem.

The cache may be missing, damaged, read-only or shared, and none of that is an error.
"""

import hashlib
import json
import os
import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path

import triton

from gputensor import triton_kernels
from gputensor.backends.cuda import planners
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
    digest = hashlib.sha256()
    for package in (triton_kernels, planners):
        for file in sorted(Path(package.__path__[0]).glob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
