"""The training text as tokens in a memory-mapped file, so that it need not fit in memory."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

from gputensor.core.dtypes import Array
from gputensor.core.errors import FormatError, KindError
from gputensor.ops.checks import as_count, describe

Encode = Callable[[str], Sequence[int]]

_BLOCK = 1 << 18  # characters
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
class Corpus:
    """What a checkpoint records of its data. `digests` has the SHA-256 of each file's text."""

    files: list[str]
    digests: list[str]
    tokens: int
    token_bytes: int

    def map(self, file: BinaryIO) -> Array:
        if os.fstat(file.fileno()).st_size != self.tokens * self.token_bytes:
            raise FormatError(f"{file.name} is damaged: it should hold {self.tokens} tokens")
        return np.memmap(file, f"<u{self.token_bytes}", mode="r")

    def check_same_text(self, files: Sequence[Path]) -> None:
        """Refuse other text than the run began with. The files may have moved."""
        began_with = ", ".join(self.files) or "Python's own text"
        if len(files) != len(self.files):
            given = ", ".join(map(str, files))
            raise FormatError(f"cannot resume with {given}: the run began with {began_with}")
        for file, name, digest in zip(files, self.files, self.digests):
            text = _Text(file)
            for _ in text:
                pass
            if text.digest != digest:
                raise FormatError(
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
            raise FormatError(f"{file} is a folder; name the text files in it, as in {file}/*.txt")
        if stat.S_ISREG(status.st_mode):
            next(file_text(file))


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
    dtype = np.dtype(np.min_scalar_type(vocabulary - 1)).newbyteorder("<")
    texts = [_Text(file) for file in files] or [_Text(None)]
    ending = [] if end_of_text is None else [end_of_text]
    for text in texts:
        for piece in chain(tokenize(text, encode), [ending]):
            tokens = np.array(piece, np.int64)
            if len(wrong := tokens[(tokens < 0) | (tokens >= vocabulary)]):
                raise FormatError(
                    f"the tokenizer gave token {wrong.max()}, and the model has only {vocabulary}"
                )
            out.write(tokens.astype(dtype).tobytes())
    out.flush()
    digests = [text.digest for text in texts]
    return Corpus(list(map(str, files)), digests, out.tell() // dtype.itemsize, dtype.itemsize)


def python_text() -> Iterator[str]:
    """The language reference that ships with Python, each paragraph once.

    Its topics overlap, and a repeated paragraph could be both trained on and held out.
    """
    from pydoc_data.topics import topics

    paragraphs = (text.strip("\n") for topic in topics.values() for text in topic.split("\n\n"))
    yield "\n\n".join(dict.fromkeys(filter(None, paragraphs)))


def file_text(path: Path) -> Iterator[str]:
    """A file in blocks, without its byte-order mark and with every line end as a line feed."""
    blank = True
    try:
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(_BLOCK):
                blank = blank and block.isspace()
                yield block
    except UnicodeDecodeError as error:
        raise FormatError(
            f"{path} is not UTF-8 text (it has the byte 0x{error.object[error.start]:02x} where "
            "UTF-8 allows none); convert it with `iconv -f ITS_ENCODING -t UTF-8`"
        ) from None
    if blank:
        raise FormatError(f"{path} is empty")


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
