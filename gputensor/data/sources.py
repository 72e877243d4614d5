"""Data files: finding them in folders, telling what each holds, and reading it as a stream."""

import bz2
import errno
import gzip
import hashlib
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal, NoReturn, TypeAlias

from tqdm import tqdm

from gputensor.core.errors import FormatError, KindError
from gputensor.ops.checks import describe, first_few

File: TypeAlias = str | os.PathLike[str]
Files: TypeAlias = File | Sequence[File]
Kind: TypeAlias = Literal["text", "json", "table", "parquet", "tokens"]

BLOCK = 1 << 18  # characters or bytes
LLM_C = {(20240520).to_bytes(4, "little"): "<u2", (20240801).to_bytes(4, "little"): "<u4"}
NPY = b"\x93NUMPY"

_HEAD = 1 << 14
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}
_BY_SUFFIX: dict[str, Kind] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".bin", ".npy"), "tokens"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
}
_UNPACK, _AS_TEXT = "unpack it, and name the folder", "save it as plain text"
_AS_RECORDS = "save it as JSON Lines or Parquet"
_REFUSED = (
    (rb"version https://git-lfs", "a git-lfs pointer, not the data", "run `git lfs pull`"),
    (rb"/annex/objects/", "a git-annex pointer, not the data", "run `git annex get`"),
    (rb".{257}ustar[\0 ]", "a tar archive", _UNPACK),
    (rb"PK\x03\x04.*(xl/|opendocument\.spr)", "a spreadsheet (xlsx or ods)", "save it as CSV"),
    (rb"PK\x03\x04.*(word/|opendocument\.text|epub)", "a docx, odt or epub document", _AS_TEXT),
    (rb"PK\x03\x04.*data\.pkl", "a PyTorch file", "save tokens as .npy"),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "a 7z or RAR archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", "pipe it in with `zstdcat`, and name - instead"),
    (rb"\xd0\xcf\x11\xe0", "an Office document (doc or xls)", "save it as plain text or CSV"),
    (rb"%PDF-", "a PDF", "extract its text with `pdftotext`"),
    (rb"\{\\rtf", "RTF", _AS_TEXT),
    (rb"ARROW1|\xff{4}..\0\0\x10\0\0\0", "an Arrow file", _AS_RECORDS),
    (rb"SQLite format 3\0", "an SQLite database", _AS_RECORDS),
    (rb"\x80[\x04\x05]\x95|\x80[\x02\x03][\]}(c]", "a pickle", _AS_RECORDS),
    (rb'GGUF.\0{3}|.{4}\0{4}\{"', "a model's weights", "name a file of text or records"),
    (rb"\x89PNG|\xff\xd8\xff[\xdb\xe0-\xef]|GIF8[79]a", "an image", "name a file of text"),
)
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_JSON = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_FIELDS = "messages|conversations?|instruction|prompt|completion|output|text|role"
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_(infos?|dict)|state\.json)\b", re.I)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|eval|test)(?![a-z])", re.I)


class Source:
    """A file, or `-` for standard input. It is read once, so a pipe will do.

    After that, `digest` is the SHA-256 of its contents: uncompressed and, if they are text,
    without a byte-order mark and with every line end as a line feed.
    """

    def __init__(self, file: File, field: str | None = None) -> None:
        self.path = Path(file)
        self.name = "standard input" if str(file) == "-" else str(file)
        self._hash = hashlib.sha256()
        self._unread: tuple[BinaryIO, ExitStack] | None = None
        with ExitStack() as held:
            stream, self.head = self._open(held)
            if self.name == "standard input" or not self.path.is_file():
                self._unread = stream, held.pop_all()
        self.kind = self._kind(field)

    def _open(self, held: ExitStack) -> tuple[BinaryIO, bytes]:
        piped = self.name == "standard input"
        stream = _Peeked(
            sys.stdin.buffer if piped else held.enter_context(self.path.open("rb")), self
        )
        self.is_plain_file = not piped and self.path.is_file()
        for magic, opener in _COMPRESSIONS.items():
            if re.match(magic, stream.head):
                stream, self.is_plain_file = _Peeked(opener(io.BufferedReader(stream)), self), False
        return io.BufferedReader(stream), stream.head

    @contextmanager
    def _stream(self) -> Iterator[tuple[BinaryIO, Callable[[bytes], bytes]]]:
        """The contents, and a function to pass each piece through."""
        stream, held = self._unread or (None, ExitStack())
        self._hash = hashlib.sha256()
        bar = tqdm(desc=f"reading {self.name}", unit="B", unit_scale=True, delay=5, disable=None)
        with held, bar:

            def noted(data: bytes) -> bytes:
                self._hash.update(data)
                bar.update(len(data))
                return data

            yield stream or self._open(held)[0], noted

    def chunks(self) -> Iterator[bytes]:
        with self._stream() as (stream, noted):
            while chunk := stream.read(BLOCK):
                yield noted(chunk)

    def blocks(self) -> Iterator[str]:
        """The text, a block at a time."""
        if self.kind in ("parquet", "tokens"):
            what = "Parquet" if self.kind == "parquet" else "a shard of token ids"
            self._refuse(f"{what}, not text", "read it with gt.data.prepare")
        blank = True
        for _, block in self._text(io.TextIOWrapper.read):
            blank = blank and block.isspace()
            yield block
        if blank:
            raise FormatError(f"{self.name} is empty")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number. One that is longer than a block comes in pieces."""
        return self._text(io.TextIOWrapper.readline)

    def _text(self, read: Callable[[io.TextIOWrapper, int], str]) -> Iterator[tuple[int, str]]:
        with self._stream() as (stream, noted):
            # Bad bytes are let through here, so that their line is known.
            text, line = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape"), 1
            while piece := read(text, BLOCK):
                try:
                    noted(piece.encode())
                except UnicodeEncodeError as error:
                    line += piece.count("\n", 0, error.start)
                    raise FormatError(
                        f"{self.name} is not UTF-8 text (it has the byte "
                        f"0x{ord(piece[error.start]) & 0xFF:02x} on line {line}, where UTF-8 "
                        "allows none); convert it with `iconv -f ITS_ENCODING -t UTF-8`"
                    ) from None
                yield line, piece
                line += piece.count("\n")

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def read_digest(self) -> str:
        for _ in self.chunks() if self.kind in ("parquet", "tokens") else self.blocks():
            pass
        return self.digest

    @property
    def opening(self) -> str:
        """The start of the text, from its first visible character."""
        return self.head.decode("utf-8-sig", "replace").lstrip()

    def _kind(self, field: str | None) -> Kind:
        """The contents decide where they can, since names are often wrong or absent."""
        head, named = self.head, kind_by_name(self.path)
        if head.startswith(b"PAR1\x15") or (named == "parquet" and head.startswith(b"PAR1")):
            return "parquet"
        if head.startswith((*LLM_C, NPY)):
            return "tokens"
        for magic, what, advice in _REFUSED:
            if re.match(magic, head.removeprefix(b"\xef\xbb\xbf"), re.S):
                self._refuse(what, advice)
        if len(head) < _HEAD and not self.opening:
            raise FormatError(f"{self.name} is empty")
        is_binary = len(_BINARY.findall(head)) > max(len(head) // 100, 1)
        if self.path.suffix.lower() != ".npy" and named == "tokens":
            if is_binary or "\N{REPLACEMENT CHARACTER}" in self.opening[:-1]:
                return "tokens"
        elif encoding := _wide_encoding(head, is_binary):
            convert = f"convert it with `iconv -f {encoding} -t UTF-8`"
            self._refuse(f"not UTF-8 text but {encoding}", convert)
        if is_binary:
            self._refuse("binary, not text", "if it holds 16-bit token ids, end its name in .bin")
        if named in ("json", "table", "parquet") and re.match(
            r"(?i)<(!doctype|html)", self.opening
        ):
            self._refuse("a web page, not the data", "download the raw file")
        if named == "parquet":
            self._refuse("not a Parquet file", "give it the name of what it holds")
        return named if named in ("json", "table") else self._kind_of_text(field)

    def _kind_of_text(self, field: str | None) -> Kind:
        fields = re.escape(field) if field else _FIELDS
        if _JSON.match(self.opening) and (
            not self.path.suffix or re.search(rf'"({fields})"\s*:', self.opening, re.I)
        ):
            return "json"
        header = re.split(r"[,;\t]", re.split(r"[\r\n]", self.opening)[0])
        names = [name.strip(' "') for name in header]
        known = [name for name in names if re.fullmatch(fields, name, re.I)]
        is_header = len(names) > 1 and all(re.fullmatch(r"[\w.-]*", name) for name in names)
        return "table" if known and (field or is_header) else "text"

    def _refuse(self, what: str, advice: str) -> NoReturn:
        raise FormatError(f"{self.name} is {what}; {advice}")


def _wide_encoding(head: bytes, is_binary: bool) -> str | None:
    """Only to name it in a refusal."""
    for encoding in ("UTF-32LE", "UTF-32BE", "UTF-16LE", "UTF-16BE"):
        if head.startswith("\ufeff".encode(encoding)):
            return encoding[:-2]
        text = "".join(head[:1024].decode(encoding, "replace").split())
        spaced = any(blank.encode(encoding) in head for blank in " \n")
        if b"\0" in head and (is_binary or spaced) and text.isprintable():
            narrow = sum(c < "\u0800" for c in text)
            if narrow > len(text) / 2 or (spaced and "\ufffd" not in text and not _is_utf8(head)):
                return encoding
    return None


def _is_utf8(head: bytes) -> bool:
    return "\N{REPLACEMENT CHARACTER}" not in head.decode(errors="replace")[:-1]


class _Peeked(io.RawIOBase):
    """A stream whose first bytes are known before it is read, and whose faults name the file."""

    def __init__(self, stream: BinaryIO, source: Source) -> None:
        self._stream, self._name = stream, source.name
        self.head = self._pending = self._guarded(stream.read, _HEAD)

    def _guarded(self, read: Callable[[int], bytes], size: int) -> bytes:
        try:
            return read(size)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise
            raise FormatError(f"{self._name} is damaged or cut short: {error}") from None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._pending[: len(buffer)] or self._guarded(self._stream.read, len(buffer))
        buffer[: len(data)], self._pending = data, self._pending[len(data) :]
        return len(data)


def kind_by_name(path: Path) -> Kind | None:
    name = re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower())
    return _BY_SUFFIX.get(os.path.splitext(name)[1])


def find_files(files: Files, exclude: Sequence[File] = ()) -> tuple[list[Path], list[str]]:
    """The files named and those in the folders named, and notes on what a folder's left out."""
    named = [files] if isinstance(files, str | os.PathLike) else files
    if not (isinstance(named, Sequence) and all(isinstance(f, str | os.PathLike) for f in named)):
        raise KindError(f"data is named by a path or a list of paths, not {describe(files)}")
    paths, notes = [], []
    excluded = {Path(file).expanduser().resolve() for file in exclude}
    for path in (Path(file).expanduser() for file in named):
        if str(path) == "-" or not path.is_dir():
            if str(path) != "-" and not path.exists():
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
            paths.append(path)
            continue
        found = sorted(_visible_files(path))
        kept = _data_among([f for f in found if excluded.isdisjoint(_and_above(f))], path)
        if not kept:
            raise FormatError(
                f"{path} is a folder with no data files ({', '.join(_BY_SUFFIX)}); name any "
                "others one by one"
            )
        if left := sorted(str(file.relative_to(path)) for file in set(found) - set(kept)):
            notes.append(f"{path}: read {len(kept)} of its files, and not {first_few(left, 5)}")
        paths += kept
    if paths.count(Path("-")) > 1:
        raise FormatError("standard input can be read only once; name - once")
    return paths, notes


def _and_above(file: Path) -> list[Path]:
    return [file.resolve(), *file.resolve().parents]


def _visible_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if not path.name.startswith((".", "__")):
            yield from _visible_files(path) if path.is_dir() else [path]


def _data_among(files: list[Path], folder: Path) -> list[Path]:
    """A dataset's folder also has its description, and often splits that are not for training."""
    files = [file for file in files if kind_by_name(file) and file.stat().st_size]
    if shards := [file for file in files if kind_by_name(file) == "tokens"]:
        files = shards  # any text beside them is what they were made from
    described = [file for file in files if not _NOT_DATA.match(file.name)]
    if any(kind_by_name(file) != "text" for file in described):
        files = described
    splits = {file: str(file.relative_to(folder)) for file in files}
    if any(map(_TRAINING.search, splits.values())):
        return [f for f in files if _TRAINING.search(splits[f]) or not _HELD_OUT.search(splits[f])]
    return files
