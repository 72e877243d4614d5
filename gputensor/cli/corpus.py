"""The training text as tokens in a memory-mapped file, so that it need not fit in memory."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

from gputensor.cli.errors import CommandError
from gputensor.cli.text import Encode, file_text, python_text, tokenize
from gputensor.core.backend import Array


@dataclass(frozen=True)
class Corpus:
    """What a checkpoint records of its data. `digests` has the SHA-256 of each file's text."""

    files: list[str]
    digests: list[str]
    tokens: int
    token_bytes: int

    def map(self, file: BinaryIO) -> Array:
        if os.fstat(file.fileno()).st_size != self.tokens * self.token_bytes:
            raise CommandError(f"{file.name} is damaged: it should hold {self.tokens} tokens")
        return np.memmap(file, f"<u{self.token_bytes}", mode="r")

    def check_same_text(self, files: Sequence[Path]) -> None:
        """Refuse other text than the run began with. The files may have moved."""
        began_with = ", ".join(self.files) or "Python's own text"
        if len(files) != len(self.files):
            given = ", ".join(map(str, files))
            raise CommandError(f"cannot resume with {given}: the run began with {began_with}")
        for file, name, digest in zip(files, self.files, self.digests):
            text = _Text(file)
            for _ in text:
                pass
            if text.digest != digest:
                raise CommandError(
                    f"cannot resume with {file}: its text is not what {name} held when the run "
                    "began; name no files to go on with the tokens that the run has kept"
                )


class _Text:
    """The blocks of a file, or of Python's own text. Reads once, so a pipe will do."""

    def __init__(self, file: Path | None) -> None:
        self._file, self._hash = file, hashlib.sha256()

    def __iter__(self) -> Iterator[str]:
        blocks = file_text(self._file) if self._file else python_text()
        with tqdm(desc=f"reading {self._file}", unit="B", unit_scale=True, delay=5) as bar:
            for block in blocks:
                self._hash.update(data := block.encode())
                yield block
                bar.update(len(data))

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()


def check_readable(files: Sequence[Path]) -> None:
    """Find the quick faults before a model is fetched or hours go into the first file."""
    for file in files:
        status = file.stat()
        if stat.S_ISDIR(status.st_mode):
            raise CommandError(f"{file} is a folder; name the text files in it, as in {file}/*.txt")
        if stat.S_ISREG(status.st_mode):
            next(file_text(file))


def scratch_file() -> BinaryIO:
    """A file with no name, which goes when the process does. /tmp is often memory; /var/tmp not."""
    on_disk = not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK)
    return tempfile.TemporaryFile(dir="/var/tmp" if on_disk else None)


def write_tokens(
    files: Sequence[Path], out: BinaryIO, encode: Encode, vocabulary: int, end_of_text: int | None
) -> Corpus:
    """Tokenize the files one after another, with `end_of_text` after each."""
    dtype = np.dtype(np.min_scalar_type(vocabulary - 1)).newbyteorder("<")
    texts = [_Text(file) for file in files] or [_Text(None)]
    ending = [] if end_of_text is None else [end_of_text]
    for text in texts:
        for piece in chain(tokenize(text, encode), [ending]):
            tokens = np.array(piece, np.int64)
            if (highest := tokens.max(initial=0)) >= vocabulary:
                raise CommandError(
                    f"the tokenizer gave token {highest}, and the model has only {vocabulary}"
                )
            out.write(tokens.astype(dtype).tobytes())
    out.flush()
    digests = [text.digest for text in texts]
    return Corpus(list(map(str, files)), digests, out.tell() // dtype.itemsize, dtype.itemsize)
