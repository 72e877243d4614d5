"""Counts the reference step with f32 weights under autocast, beside the one in pure bf16."""

import gputensor as gt
from benchmarks.reference_step import BATCH, CONTEXT, config, step_of
from gputensor.models import GPT2


def counts(is_cast: bool, compiled: bool) -> str:
    """Of a warm step, in a dry run for an H100."""
    with gt.dry_run("h100") as report:
        model = GPT2(config(), dtype=gt.f32 if is_cast else gt.bf16)
        batch = [gt.randint(0, model.config.vocab_size, (BATCH, CONTEXT)) for _ in range(2)]
        step = gt.autocast(gt.bf16, enabled=is_cast)(step_of(model))
        step = gt.compile(step) if compiled else step
        for _ in range(2):
            step(*batch)
        peak = report.peak_bytes
        report.reset()
        step(*batch)
    return (
        f"{report.launches} launches, {report.bytes_moved / 1e9:.1f} GB moved, "
        f"{max(peak, report.peak_bytes) / 1e9:.1f} GB at the peak, "
        f"an estimated {report.estimated_seconds * 1e3:.1f} ms"
    )


if __name__ == "__main__":
    for compiled in True, False:
        for is_cast in False, True:
            name = "autocast" if is_cast else "pure bf16", "compiled" if compiled else "eager"
            print(f"{', '.join(name)}: {counts(is_cast, compiled)}")
