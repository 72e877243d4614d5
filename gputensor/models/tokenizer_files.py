"""The tokenizer files in a model's folder: whose they are, and setting another's aside."""

import hashlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gputensor.core.errors import FormatError
from gputensor.io.atomic import stamp
from gputensor.models.source import read_json

# All that transformers reads a tokenizer from.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
_CONFIG = "config.json"
_STARTED = time.time_ns()

# The files cannot tell whether a tokenizer was saved for the model before it or the one after it.
# So this program's saves to a folder pair off in their order. Here is the one still on its own.
_Half = Literal["model", "tokenizer"]
_unpaired: dict[Path, tuple[_Half, object] | None] = {}


class Origin(NamedTuple):
    """The folder that a model was read from, and the vocabulary of the tokenizer that it had."""

    folder: str
    vocabulary: str | None


def origin_of(config: Path) -> Origin:
    return Origin(str(config.parent.resolve()), _vocabulary(config.parent))


def _tokens(folder: Path) -> Any:
    """Those that a tokenizer has learned. People add others, and edit its other settings."""
    with suppress(OSError, FormatError, KeyError, TypeError):
        return read_json(folder / "tokenizer.json")["model"]["vocab"]
    with suppress(OSError, FormatError):
        return read_json(folder / "vocab.json")
    return None


def _vocabulary(folder: Path) -> str | None:
    tokens = _tokens(folder)
    text = json.dumps(tokens, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest() if tokens else None


def _stamps(folder: Path) -> object:
    return stamp(folder / _CONFIG), stamp(folder / "tokenizer.json")


def is_unpaired(folder: Path, half: _Half) -> bool:
    """Whether the folder is as this program left it, on saving that half without the other."""
    return _unpaired.get(folder.resolve()) == (half, _stamps(folder))


def note_save(folder: Path, half: _Half, paired: bool) -> None:
    _unpaired[folder.resolve()] = None if paired else (half, _stamps(folder))


def awaits_model(folder: Path) -> bool:
    """Whether the folder's tokenizer was written for the model that is saved next."""
    if folder.resolve() in _unpaired:
        return is_unpaired(folder, "tokenizer")
    # Another library wrote it while this program ran, beside a model from before.
    with suppress(FileNotFoundError):
        model = [folder / _CONFIG, *folder.glob("*.safetensors"), *folder.glob("pytorch_model*")]
        saved = max(path.stat().st_mtime_ns for path in model)
        return saved < _STARTED <= (folder / "tokenizer.json").stat().st_mtime_ns
    return False


def fits(folder: Path, config: Any, origin: Origin | None) -> bool:
    """Whether the folder's tokenizer is for the model with this config and origin."""
    if not hasattr(config, "vocab_size"):
        return False
    has_room = len(_tokens(folder) or ()) <= int(config.vocab_size)
    if has_room and awaits_model(folder):
        return True
    own = origin and origin.vocabulary
    if origin and not own and Path(origin.folder) != folder.resolve():
        own = _vocabulary(Path(origin.folder))  # the hub's cache may have been given it since
    if own and (found := _vocabulary(folder)):
        return own == found
    if not (folder / _CONFIG).exists():  # it was put there for the model that is to come
        return has_room
    with suppress(FormatError):
        old, new = (config.from_dict(c) for c in (read_json(folder / _CONFIG), config.to_dict()))
        return bool(old == new)
    return False


def set_aside(folder: Path, names: Iterable[str], new: Path) -> list[str]:
    """Copy files that a save removes in among its `new` ones, and return the copies' names.

    They may be the only copy. All get one suffix, which no file set aside earlier has.
    """
    suffixes = (f".replaced.{n}" if n > 1 else ".replaced" for n in itertools.count(1))
    suffix = next(
        suffix
        for suffix in suffixes
        if not any(os.path.lexists(folder / (name + suffix)) for name in TOKENIZER_FILES)
    )
    present = [name for name in names if (folder / name).exists()]
    for name in present:
        shutil.copy(folder / name, new / (name + suffix))
    return [name + suffix for name in present]
