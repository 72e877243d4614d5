"""The training text as tokens in a memory-mapped file, so that it need not fit in memory."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gputensor.core.dtypes import Array
from gputensor.core.errors import FormatError, KindError
from gputensor.data.sources import Source
from gputensor.ops.checks import as_count, describe

Encode = Callable[[str], Sequence[int]]

_REACH = 256  # how many characters away text is taken to be able to change a token
_CUTS_TRIED = 64
_TOKENS_COMPARED = 4


def tokenize_files(
    files: Sequence[str | os.PathLike[str]],
    encode: Encode,
    vocab_size: int,
    end_of_text: int | None = None,
) -> Array:
    """The tokens of UTF-8 files, with `end_of_text` after each, as a memory-mapped array.

    `encode` gives the ids of a string. It sees a block at a time, so the text may be larger than
    memory. The array's file is in `TMPDIR` or /var/tmp, and goes when the array does.
    """
    if isinstance(files, str | os.PathLike) or not (paths := list(map(Path, files))):
        raise KindError(f"tokenize_files: needs a list of one or more files, not {describe(files)}")
    vocab_size = as_count("tokenize_files", "vocab_size", vocab_size, least=1)
    check_readable(paths)
    with scratch_file() as file:
        return write_tokens(paths, file, encode, vocab_size, end_of_text).map(file)


@dataclass(frozen=True)
class Provenance:
    """What a checkpoint records of its data. `digests` has the SHA-256 of each file's text."""

    files: list[str]
    digests: list[str]
    tokens: int
    token_bytes: int

    def check_same_text(self, files: Sequence[Path]) -> None:
        """Refuse other text than the run began with. The files may have moved."""
        began_with = ", ".join(self.files) or "Python's own text"
        if len(files) != len(self.files):
            given = ", ".join(map(str, files))
            raise FormatError(f"cannot resume with {given}: the run began with {began_with}")
        for file, name, digest in zip(files, self.files, self.digests):
            if Source(file).read_digest() != digest:
                raise FormatError(
                    f"cannot resume with {file}: its text is not what {name} held when the run "
                    "began; name no files to go on with the tokens that the run has kept"
                )


class Corpus(Provenance):
    """A plain stream of tokens."""

    def map(self, file: BinaryIO) -> Array:
        if os.fstat(file.fileno()).st_size != self.tokens * self.token_bytes:
            raise FormatError(f"{file.name} is damaged: it should hold {self.tokens} tokens")
        return np.memmap(file, f"<u{self.token_bytes}", mode="r")


class PythonText:
    """Stands for a file when none is named."""

    name, kind = "Python's own text", "text"

    def blocks(self) -> Iterator[str]:
        return python_text()

    @property
    def digest(self) -> str:
        return hashlib.sha256(next(python_text()).encode()).hexdigest()


def check_readable(files: Sequence[Path]) -> None:
    """Find the quick faults before a model is fetched or hours go into the first file."""
    for file in files:
        if file.is_dir():
            raise FormatError(f"{file} is a folder; name the text files in it, as in {file}/*.txt")
        if file.is_file() or not file.exists():
            next(Source(file).blocks())


def scratch_folder() -> str | None:
    """/tmp is often memory, and /var/tmp is not. None stands for Python's own choice."""
    return "/var/tmp" if not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK) else None


def scratch_file() -> BinaryIO:
    """A file with no name, which goes when the process does."""
    return tempfile.TemporaryFile(dir=scratch_folder())


def digest_of(tokens: Array) -> str:
    return hashlib.sha256(tokens.data).hexdigest()


def write_tokens(
    files: Sequence[Path], out: BinaryIO, encode: Encode, vocabulary: int, end_of_text: int | None
) -> Corpus:
    """Tokenize the files one after another, with `end_of_text` after each."""
    dtype = narrowest(vocabulary)
    texts: Sequence[Source | PythonText] = [Source(file) for file in files] or [PythonText()]
    ending = [] if end_of_text is None else [end_of_text]
    for text in texts:
        for piece in chain(tokenize(text.blocks(), encode), [ending]):
            out.write(in_vocabulary(piece, vocabulary).astype(dtype).tobytes())
    out.flush()
    digests = [text.digest for text in texts]
    return Corpus(list(map(str, files)), digests, out.tell() // dtype.itemsize, dtype.itemsize)


def narrowest(values: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype(np.min_scalar_type(values - 1)).newbyteorder("<")


def in_vocabulary(ids: Sequence[int] | Array, size: int, who: str = "the tokenizer") -> Array:
    tokens = np.asarray(ids, np.int64)
    if len(wrong := tokens[(tokens < 0) | (tokens >= size)]):
        raise FormatError(f"{who} gave token {wrong.max()}, and the model has only {size}")
    return tokens


def started(ids: Sequence[int], start: Sequence[int]) -> list[int]:
    """With the tokenizer's start, once: a text may have its own."""
    return list(ids) if list(ids[: len(start)]) == list(start) else [*start, *ids]


def python_text() -> Iterator[str]:
    """The language reference that ships with Python, each paragraph once.

    Its topics overlap, and a repeated paragraph could be both trained on and held out.
    """
    from pydoc_data.topics import topics

    paragraphs = (text.strip("\n") for topic in topics.values() for text in topic.split("\n\n"))
    yield "\n\n".join(dict.fromkeys(filter(None, paragraphs)))


def tokenize(blocks: Iterable[str], encode: Encode) -> Iterator[Sequence[int]]:
    """The tokens that the whole text would give, in pieces.

    Each piece is encoded behind the end of the one before, whose tokens are then dropped. So a
    tokenizer that treats the start of a text specially does so only once.
    """
    text, done = "", 0
    for block in blocks:
        text += block
        if found := _find_cut(text, encode):
            cut, tokens = found
            yield tokens[done:]
            text = text[cut - _REACH :]
            done = len(encode(text[:_REACH]))
    yield encode(text)[done:]


def _find_cut(text: str, encode: Encode) -> tuple[int, Sequence[int]] | None:
    """A place near the end that no token spans, and the tokens before it."""
    last = len(text) - _REACH
    for cut in range(last, max(last - _CUTS_TRIED, 2 * _REACH), -1):
        before = encode(text[cut - _REACH : cut])
        if encode(text[cut - _REACH :])[: len(before)] == before:
            tokens = encode(text[:cut])
            # In a long run of digits or of one letter, tokens depend on where the run began.
            if tokens[-_TOKENS_COMPARED:] == before[-_TOKENS_COMPARED:]:
                return cut, tokens
    return None
