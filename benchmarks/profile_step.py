"""Times the compiled reference step with no peer, and writes where its time goes to results.md."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import gputensor as gt
from benchmarks import reference_step
from benchmarks.gpu_models import reference_model
from benchmarks.jobs import turn
from benchmarks.timing import Work, median_seconds
from gputensor.io.atomic import write_text
from gputensor.markup.units import size_text, time_text


def sections(device: str) -> Iterator[str]:
    model, batch = reference_model(device)
    step = partial(gt.compile(reference_step.step_of(model)), *batch)
    losses = [step().item() for _ in range(4)]
    if not losses[-1] < losses[0]:
        raise ArithmeticError(f"the loss does not fall: {losses}")
    if device == "cuda":
        (seconds,) = median_seconds([step], device)
        peak = size_text(gt.memory_stats(device).peak_bytes)
        yield f"{time_text(seconds)} a step, {batch[0].numel() / seconds:,.0f} tokens/s, {peak}."

    with gt.profile(device):  # a warm-up, as launches outside the graph are prepared anew
        step()
    with turn():
        with gt.profile(device) as profile:
            step()
        table = repr(profile)  # this measures the roofline
    yield f"By op, launched one by one:\n\n```\n{table}\n```"

    with turn():
        rows = kernel_rows(step)
    if rows:
        table = "\n".join(f"{time_text(t):>10} {calls:>5}  {name}" for t, calls, name in rows)
        total = time_text(sum(row[0] for row in rows))
        yield f"By kernel, inside the CUDA graph, {total} in all:\n\n```\n{table}\n```"


def kernel_rows(step: Work) -> list[tuple[float, int, str]]:
    """Seconds, launches and name. PyTorch's profiler sees every kernel of the process."""
    with torch.profiler.profile() as profiler:
        step()
        gt.synchronize()
    return sorted(
        (
            (event.self_device_time_total / 1e6, event.count, event.key)
            for event in profiler.key_averages()
            if event.device_type.name == "CUDA"
        ),
        reverse=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--smoke", action="store_true", help="tiny, on emulated, with no times")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    gt.manual_seed(0)
    written = []
    for section in sections("emulated" if arguments.smoke else "cuda"):
        print(section, flush=True)
        written.append(section)
        write_text(arguments.out / "results.md", "\n\n".join(written) + "\n")


if __name__ == "__main__":
    main()
