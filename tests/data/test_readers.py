"""Files as people save them give the same examples, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import sys
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gputensor as gt
from gputensor.data.corpus import python_text
from gputensor.data.records import read_records
from gputensor.data.sources import Source
from gputensor.models.tokenizer import ByteTokenizer
from tests.data.chats import chat, json_lines, marked, tokenizer_in, written

BYTES = ByteTokenizer()
RECORDS = [
    {"prompt": 'Say "hi", twice; é\u2028', "completion": "hi\n\nhi"},
    {"prompt": "007", "completion": "NA"},
]
EXPECTED = [f"{record['prompt']}[[{record['completion']}]]" for record in RECORDS]
PROSE = next(python_text())[:3000]
IDS = np.random.default_rng(0).integers(0, 50257, 200_001)


def table(records, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def parquet(records):
    pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def llm_c(ids, magic=20240520, dtype="<u2"):
    return np.array([magic, 1, len(ids), *[0] * 253], "<i4").tobytes() + ids.astype(dtype).tobytes()


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, PROSE)
    return file.getvalue()


def tarred():
    member = tarfile.TarInfo("a.txt")
    member.size = 100_000
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(member, io.BytesIO(b"a" * member.size))
    return file.getvalue()


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def prepared(name, contents, **options):
        data = contents if isinstance(contents, bytes) else contents.encode()
        if name == "-":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        else:
            (tmp_path / name).write_bytes(data)
        return gt.data.prepare(name, BYTES, 64, **options)

    return prepared


FORMS = {
    "lines.jsonl": json_lines(RECORDS),
    "lines.json": json_lines(RECORDS).rstrip("\n"),
    "lines.txt": json_lines(RECORDS),
    "joined.jsonl": json_lines(RECORDS[:1]) + "\ufeff" + json_lines(RECORDS[1:]),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "commas.csv": table(RECORDS),
    "excel.csv": table(RECORDS, ";") + ";\n",
    "tabs.tsv": table(RECORDS, "\t"),
    "capitals.csv": table([{"id": 1} | {k.title(): v for k, v in r.items()} for r in RECORDS]),
}


@pytest.mark.parametrize("name", FORMS)
def test_records_read_the_same_however_they_are_saved(prepared, name):
    text = FORMS[name]
    windows = ("\ufeff" + f"\n{text}\n\n".replace("\n", "\r\n")).encode()
    for file, contents in [
        (name, text),
        (name.upper(), windows),
        (f"{name}.gz", gzip.compress(windows)),
        (f"{name}.bz2", bz2.compress(windows)),
        (f"{name}.xz", lzma.compress(windows, preset=0)),
        ("-", text),
        ("-", gzip.compress(windows)),
    ]:
        assert marked(prepared(file, contents), BYTES) == EXPECTED


def test_parquet(prepared, tmp_path):
    data = parquet(RECORDS)
    for name, contents in ("a.parquet", data), ("-", data), ("a.gz", gzip.compress(data)):
        found = prepared(name, contents)
        assert marked(found, BYTES) == EXPECTED
        found.summary.check_same_text([tmp_path / "a.parquet"])

    calls = [[{"function": {"name": "f", "arguments": {name: 1}}}] for name in "xy"]
    records = [{"messages": [*chat("Q"), {"role": "assistant", "tool_calls": c}]} for c in calls]
    (tmp_path / "b.parquet").write_bytes(parquet(records))
    tokenizer = tokenizer_in(tmp_path / "model", "tools")
    files = "b.parquet", written(tmp_path / "b.jsonl", records)
    assert len({gt.data.prepare(file, tokenizer, 99).summary.digest for file in files}) == 1


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("train.bin", IDS.astype("<u2").tobytes()),
        ("train.bin.gz", gzip.compress(IDS.astype("<u2").tobytes(), 1)),
        ("fineweb.bin", llm_c(IDS)),
        ("-", llm_c(IDS, 20240801, "<u4")),
        ("shard.npy", saved(lambda file: np.save(file, IDS))),
    ],
    ids=["nanoGPT", "gzipped", "llm.c", "llm.c for Llama 3", "NumPy"],
)
def test_token_shards(prepared, name, contents):
    data = prepared(name, contents, vocab_size=50257)
    batches, expected = data.batches(4), gt.data.TokenWindows(IDS, 64, 4)
    assert data.summary.tokens == len(IDS)
    assert batches.batch(9)[0].tolist() == expected.batch(9)[0].tolist()
    with pytest.raises(gt.FormatError, match=r"gave token \d+, and the model has only 256"):
        prepared(name, contents)
    if name != "-":
        with pytest.raises(gt.FormatError, match="a shard of token ids, not text"):
            gt.data.tokenize_files([name], BYTES.encode, 256)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("notes.txt", PROSE),
        ("notes.bin", PROSE),
        ("-", "text, as it happens, is prose\n" + PROSE),
        ("-", "[1] A footnote\n{braces}"),
        ("log.txt", "\x1b[1mbold\x1b[0m\x0c\n" * 50),
        ("stray.txt", PROSE + " \0" + PROSE),
    ],
    ids=range(6),
)
def test_text_is_text(prepared, name, text):
    data = prepared(name, text)
    ids = [id_ for ids, _, _ in data.evaluation(1) for id_ in ids.tolist()[0]]
    assert not len(data) and bytes(ids).rstrip(b"\0") == text.encode()[:-1]


LINES = '{"text": "a b"}\n\n'
REFUSED = [
    ("a.txt", PROSE.encode("utf-16-le"), "not UTF-8 text but UTF-16LE"),
    ("a.txt", ("мир " * 99).encode("utf-16-be"), "UTF-16BE"),
    ("a.txt", ("你好，世界。" * 99 + "\n").encode("utf-16-le"), "not UTF-8"),
    ("a.csv", table(RECORDS).encode("utf-16"), "iconv -f UTF-16 "),
    ("a.txt", PROSE.encode("utf-32"), "iconv -f UTF-32 "),
    ("a.txt", (IDS % 65).astype("<u2").tobytes(), "16-bit token ids"),
    ("a.dat", IDS.astype("<u2").tobytes(), "16-bit token ids"),
    ("a.bin", IDS.astype("<u4").tobytes(), "32-bit or 64-bit ids"),
    ("a.bin", llm_c(IDS % 256)[:-2], "should hold 200,001 tokens"),
    ("a.npy", saved(lambda file: np.save(file, np.ones(3))), "not a row of ids"),
    ("a.txt", tarred(), "a tar archive"),
    ("a.tgz", gzip.compress(tarred()), "a tar archive"),
    ("a.txt", r"{\rtf1\ansi hello}", "RTF"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "git lfs pull"),
    ("a.zip", zipped("a.txt"), "a zip archive"),
    ("a.csv", zipped("xl/workbook.xml"), "a spreadsheet"),
    ("a.docx", zipped("word/document.xml"), "a docx"),
    ("a.pdf", "%PDF-1.4\n", "a PDF"),
    ("a.pkl", pickle.dumps(RECORDS), "a pickle"),
    ("a.zst", pa.compress(PROSE.encode(), "zstd", asbytes=True), "zstd"),
    ("a.csv", "<!DOCTYPE html>\n<html>", "a web page"),
    ("a.jsonl.gz", gzip.compress(LINES.encode() * 9000)[:-9], "cut short"),
    ("a.parquet", parquet(RECORDS)[:-9], "damaged"),
    ("a.parquet", parquet([{"text": "a b"}, {"text": None}]), "row 2: a record needs"),
    ("a.parquet", parquet([{"body": "a"}]), "row 1: .* has 'body'"),
    ("a.jsonl", LINES + '{"text": "a\n', "line 3: this is not valid JSON"),
    ("a.jsonl", '{"text": "a",\n' + LINES, "line 1: this is not valid JSON"),
    ("a.jsonl", (LINES + '{"text": "é"}').encode("latin-1"), "0xe9 on line 3"),
    ("a.jsonl", LINES + r'{"text": "\ud83d"}', "line 3: .* half a character"),
    ("a.json", '[\n{"text": "a b"},\n{\n"body": 1\n}]', r"line 3 \(record 2\): a record needs"),
    ("a.json", '[\n{"text": "a b"},\n{"text" 1}]', "line 3: this is not valid JSON"),
    ("a.json", '[{"text": "a b"},\n', "line 1: this is not valid JSON"),
    ("a.json", "[]", "has no records"),
    ("a.csv", "text\n", "has no records"),
    ("a.csv", 'text\n"a\nb"\nc, d\n', "line 4: there are 2 cells and 1 columns"),
    ("a.csv", 'text\na\n"b\nc\n', "line 3: this is not valid CSV"),
    ("a.csv", "text,Text\na,b\n", "two columns are named 'text'"),
    ("a.csv", "My data\ntext\na\n", "line 1, which must name the columns"),
    ("-", "", "is empty"),
]


@pytest.mark.parametrize(("name", "contents", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_read_is_named(prepared, tmp_path, name, contents, message):
    with pytest.raises(gt.FormatError, match=f"^({name}|standard input).*{message}"):
        prepared(name, contents, out="tokens")
    assert not (tmp_path / "tokens").exists()


def test_only_arrays_and_parquet_need_the_extra(prepared, monkeypatch):
    files = {"a.parquet": parquet(RECORDS), "a.json": FORMS["array.json"]}
    for module in ("pyarrow", "ijson"):
        monkeypatch.setitem(sys.modules, module, None)
    for name in ("lines.jsonl", "commas.csv"):
        assert len(prepared(name, FORMS[name])) == 2
    for name, contents in files.items():
        with pytest.raises(ImportError, match=r"pip install 'gputensor\[data\]'"):
            prepared(name, contents)


def test_a_folder_gives_its_training_data_and_names_the_rest(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("data/train-1.jsonl", "data/train-0.jsonl", "data/test.jsonl", "mine.jsonl"):
        written(tmp_path / name, [{"text": name}])
    for name in ("README.md", "dataset_info.json", "cover.png", ".hidden.jsonl", "notes.txt"):
        (tmp_path / name).write_text("words")
    data = gt.data.prepare(tmp_path, BYTES, 64, exclude=[tmp_path / "mine.jsonl"])
    assert marked(data, BYTES) == ["[[data/train-0.jsonl]]", "[[data/train-1.jsonl]]", "[[words]]"]
    [note] = data.summary.notes
    assert note.endswith("README.md, cover.png, data/test.jsonl, dataset_info.json, mine.jsonl")
    (tmp_path / "empty").mkdir()
    with pytest.raises(gt.FormatError, match="a folder with no data files"):
        gt.data.prepare(tmp_path / "empty", BYTES, 64)


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.jsonl", json_lines), ("a.json", json.dumps), ("a.csv", table), ("a.parquet", parquet)],
    ids=["lines", "array", "table", "parquet"],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, write):
    contents = write([{"text": f"{n} {PROSE!r}"} for n in range(4000)])
    (file := tmp_path / name).write_bytes(contents if name == "a.parquet" else contents.encode())
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_records(Source(file), None))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 4000 and peak < 4000 * len(PROSE) / 4
