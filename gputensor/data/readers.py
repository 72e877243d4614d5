"""The rows of JSON, CSV and Parquet files, and the ids in token shards, a few at a time."""

import csv
import importlib
import io
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from gputensor.core.dtypes import Array
from gputensor.core.errors import Error, FormatError
from gputensor.data.corpus import scratch_file
from gputensor.data.sources import BLOCK, LLM_C, NPY, Source

Rows: TypeAlias = Iterator[tuple[str, Any]]  # each with where it is, such as "a.csv, line 3"

_LARGEST_RECORD = 1 << 26  # characters
_PARQUET_ROWS = 64
_LLM_C_HEADER = 1024  # bytes


class MissingReaderError(Error, ImportError):
    """A package of the `data` extra is not installed."""


def _library(module: str, source: Source) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingReaderError(
            f"reading {source.name} needs {module.partition('.')[0]}; install it with: "
            "pip install 'gputensor[data]'"
        ) from None


def read_rows(source: Source, columns: frozenset[str]) -> Rows:
    """`columns` are the lower-case names that may be used. A row may hold others too."""
    if source.kind == "parquet":
        return _parquet_rows(source, columns)
    if source.kind == "table":
        return _table_rows(source, columns)
    # Either form is found under either name. A line that is a list of messages is a record.
    first, second, *_ = [*re.split(r"\s*[\r\n]", source.opening, maxsplit=2), ""]
    is_chat = "messages" in columns and re.match(r'\[\s*\{[^{\[]*"(role|from)"\s*:', first)
    is_array = first.startswith("[") and not is_chat
    spans_lines = first.endswith(("{", "[", ",")) and second[:1] not in ("", "{")
    return _json_values(source, is_array) if is_array or spans_lines else _json_lines(source)


def _check_size(size: int, source: Source, line: int) -> None:
    if size > _LARGEST_RECORD:
        raise FormatError(
            f"{source.name}, line {line}: a record is longer than {_LARGEST_RECORD:,} characters; "
            "a JSON file must be a list of records, or have one on each line"
        )


def _whole_lines(source: Source) -> Iterator[tuple[int, str]]:
    pieces: list[str] = []
    for number, piece in source.lines():
        pieces.append(piece)
        if piece.endswith("\n"):
            yield number, "".join(pieces)
            pieces = []
        _check_size(len(pieces) * BLOCK, source, number)
    if pieces:
        yield number, "".join(pieces)


def _json_lines(source: Source) -> Rows:
    for number, line in _whole_lines(source):
        if line := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their marks
            where = f"{source.name}, line {number}"
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = re.sub(r"(?: at)?: line \d+ (column \d+).*", r" at \1", str(error))
                raise FormatError(f"{where}: this is not valid JSON: {reason}") from None
            yield where, row


def _json_values(source: Source, is_array: bool) -> Rows:
    """ijson counts no lines, so it is given one at a time."""
    ijson = _library("ijson", source)
    found = ijson.sendable_list()
    parser = ijson.items_coro(found, "item" * is_array, use_float=True, multiple_values=True)
    count = size = start = number = 0
    for line, piece in chain(source.lines(), [(0, "")]):
        number = line or number
        start = start or (number if "{" in piece else 0)
        _check_size(size := size + len(piece), source, start or number)
        fault = None
        try:
            parser.send(piece.encode()) if piece else parser.close()
        except (ijson.JSONError, UnicodeError) as error:
            fault = str(error).splitlines()[0]
        for row in found:
            count += 1
            yield f"{source.name}, line {start or number} (record {count})", row
            start = size = 0
        if found and piece.rstrip().endswith("{"):
            start = number
        found.clear()
        if fault:
            raise FormatError(f"{source.name}, line {number}: this is not valid JSON: {fault}")


def _table_rows(source: Source, columns: frozenset[str]) -> Rows:
    """Python's reader, unlike Arrow's, knows the line of a row that follows quoted line ends."""
    lines = _whole_lines(source)
    first, header = next(((n, s) for n, s in lines if s.strip(",;\t \n")), (0, ""))
    if told := re.fullmatch(r"sep=(.)\n", header):  # Excel's own hint
        first, header = next(lines, (0, ""))

    def fit(delimiter: str) -> tuple[int, int]:
        names = [name.strip(' "\n').lower() for name in header.split(delimiter)]
        return len(columns.intersection(names)), len(names)

    usual = "\t,;|" if ".tsv" in source.path.name.lower() else ",;\t|"
    delimiter = told[1] if told else max(usual, key=fit)
    csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_RECORD))
    reader = csv.reader(
        chain([header], (line for _, line in lines)),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in header,
        strict=True,
    )
    where = f"{source.name}, line {first}"
    try:
        names = [name.strip().lower() for name in next(reader, [])]
        if twice := sorted(name for name in columns if names.count(name) > 1):
            raise FormatError(f"{where}: two columns are named {twice[0]!r}")
        if columns.isdisjoint(names):
            yield f"{where}, which must name the columns", dict.fromkeys(names, "")
        while True:
            where = f"{source.name}, line {first + reader.line_num}"
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(names) :]):
                raise FormatError(
                    f"{where}: there are {len(cells)} cells and {len(names)} columns; put double "
                    f"quotes around a cell that holds {delimiter!r}"
                )
            repeats_header = [cell.strip("\ufeff ").lower() for cell in cells] == names
            if any(map(str.strip, cells)) and not (repeats_header and len(names) > 1):
                yield where, dict(zip(names, cells))
    except csv.Error as error:
        raise FormatError(
            f"{where}: this is not valid CSV: {error}; a quoted cell must be closed, with each "
            "quote inside it doubled"
        ) from None


def _parquet_rows(source: Source, columns: frozenset[str]) -> Rows:
    arrow, parquet = _library("pyarrow", source), _library("pyarrow.parquet", source)
    with ExitStack() as held:
        file = held.enter_context(
            source.path.open("rb") if source.is_plain_file else scratch_file()
        )
        if not source.is_plain_file:  # its index is at its end
            file.writelines(source.chunks())
        count = 0
        try:
            # Without a buffer, a whole row group is read at once, and that may be the whole file.
            table = parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
            names = table.schema_arrow.names
            wanted = [name for name in names if name.strip().lower() in columns]
            others = dict.fromkeys(set(names) - set(wanted), "")  # for an error to list
            for batch in table.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False):
                for row in batch.to_pylist():
                    count += 1
                    yield f"{source.name}, row {count}", others | _without_nulls(row)
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            reason = " ".join(str(error).split())
            raise FormatError(f"{source.name} is damaged after row {count}: {reason}") from None
    if source.is_plain_file:
        source.read_digest()


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct the fields of all, such as the arguments of every other tool."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def read_tokens(source: Source) -> Iterator[Array]:
    """The ids in a shard of llm.c's, a NumPy file, or nanoGPT's bare 16-bit numbers."""
    dtype, skip, expected = _shard_header(source)
    count, rest = 0, b""
    for chunk in source.chunks():
        data, skip = rest + chunk[skip:], 0
        ids = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        count, rest = count + len(ids), data[ids.nbytes :]
        yield ids
    if rest or expected not in (None, count):
        promised = "a whole number of" if expected is None else f"{expected:,}"
        raise FormatError(
            f"{source.name} is damaged or cut short: it should hold {promised} tokens of "
            f"{dtype.itemsize} bytes"
        )


def _shard_header(source: Source) -> tuple[np.dtype[Any], int, int | None]:
    """The dtype of the ids, where they start, and how many there are if the file says."""
    head = source.head
    if dtype := LLM_C.get(head[:4]):
        return np.dtype(dtype), _LLM_C_HEADER, int.from_bytes(head[8:12], "little")
    if head.startswith(NPY):
        stream, npy = io.BytesIO(head), np.lib.format
        try:
            old = npy.read_magic(stream) == (1, 0)
            shape, _, stored = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
                stream
            )
        except ValueError as error:
            raise FormatError(f"{source.name} is damaged: {error}") from None
        if len(shape) != 1 or stored.kind not in "iu":
            raise FormatError(f"{source.name} holds {stored} of shape {shape}, not a row of ids")
        return stored, stream.tell(), shape[0]
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    if len(halves) >= 32 and halves[1::2].max() < 4 <= halves[::2].max():
        raise FormatError(
            f"{source.name} seems to hold 32-bit or 64-bit ids, and a .bin file without a header "
            "is read as 16-bit ones; save them with numpy.save"
        )
    return np.dtype("<u2"), 0, None
