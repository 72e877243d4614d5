"""Time and peak memory of preparing and packing a chat file, and one ten times as large.

python -m benchmarks.prepare_data [--model NAME] [--records N] [--formats jsonl json csv parquet]
"""

import argparse
import csv
import json
import multiprocessing
import random
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gputensor as gt
from gputensor.data.corpus import python_text

CONTEXT, BATCH = 2048, 8
FORMATS = ("jsonl", "json", "csv", "parquet")


def records(count: int) -> Iterator[dict[str, str]]:
    """Lengths are log-normal, with a long tail as in real chat data."""
    text, draws = next(python_text()), random.Random(0)

    def passage(log_length: float) -> str:
        start = draws.randrange(len(text) - 20_000)
        return text[start : start + 20 + int(draws.lognormvariate(log_length, 0.9))]

    return ({"instruction": passage(4.5), "output": passage(6.0)} for _ in range(count))


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records(count))), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["instruction", "output"])
            csv.writer(file).writerows(record.values() for record in records(count))
        elif path.suffix == ".json":
            json.dump(list(records(count)), file, indent=2)
        else:
            file.writelines(json.dumps(record) + "\n" for record in records(count))


def measure(path: Path, model: str) -> str:
    """Runs in a new process. Its time is CPU time, which other programs disturb less."""
    tokenizer = gt.models.load_tokenizer(model)
    began = time.process_time()
    data = gt.data.prepare(path, tokenizer, CONTEXT)
    batches = gt.data.PackedBatches(data, BATCH, device="cpu")
    seconds = time.process_time() - began
    # getrusage would count the parent's memory too.
    [peak] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return (
        f"| {path.suffix} | {len(data):,} | {data.summary.tokens:,} | {seconds:.2f} "
        f"| {int(peak) / 1024:.0f} | {batches.fill:.2%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, default=2000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    print("| File | Examples | Tokens | CPU seconds | Peak MiB | Fill |\n" + "|---" * 6 + "|")
    for suffix in arguments.formats:
        for count in (arguments.records, 10 * arguments.records):
            spawn = multiprocessing.get_context("spawn")
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
                write(path := Path(folder, f"data.{suffix}"), count)
                print(process.submit(measure, path, arguments.model).result(), flush=True)


if __name__ == "__main__":
    main()
