"""The reference step: GPT-2 124M, batch 16 x 1024, bf16, with clipping and AdamW.

As a command, it prints the seconds that tracing the step twice and compiling it for an H100 take.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gputensor as gt
from gputensor.models import GPT2, GPT2Config

BATCH, CONTEXT = 16, 1024

BUDGETS: dict[str, dict[str, float]] = {
    "compiled": {
        "launches": 320,
        "bytes moved": 44e9,
        "arithmetic": 14.5e12,
        "peak memory": 7.5e9,
        "estimated time": 28e-3,
    },
    "with dropout": {"launches": 360, "bytes moved": 46e9},
    "eager": {"bytes moved": 62e9, "peak memory": 12e9},
}

Step = Callable[[gt.IntTensor, gt.IntTensor], gt.FloatTensor]


def config(
    layers: int = 12,
    vocabulary: int = 50257,
    width: int = 768,
    heads: int = 12,
    dropout: float = 0.0,
) -> GPT2Config:
    return GPT2Config(
        n_layer=layers,
        vocab_size=vocabulary,
        n_embd=width,
        n_head=heads,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
    )


def step_of(model: Any, lr: float = 1e-4, loss: Step | None = None) -> Step:
    loss_of = loss or model.loss
    optimizer = gt.optim.AdamW(model.parameters(), lr)

    def step(ids: gt.IntTensor, targets: gt.IntTensor) -> gt.FloatTensor:
        loss: gt.FloatTensor = loss_of(ids, targets)
        grads = loss.backward()
        grads.clip_grad_norm(1.0)
        optimizer.step(grads)
        return loss

    return step


def build(layers: int = 12, dropout: float = 0.0) -> tuple[Step, list[gt.IntTensor]]:
    """The step and its arguments, on the default device."""
    model = GPT2(config(layers, dropout=dropout), dtype=gt.bf16)
    batch = [gt.randint(0, model.config.vocab_size, (BATCH, CONTEXT)) for _ in range(2)]
    return step_of(model), batch


def counts(
    mode: str, other: Callable[[], tuple[Step, list[gt.IntTensor]]] | None = None
) -> dict[str, float]:
    """Of a warm step, in a dry run for an H100. The peak covers the first steps too.

    `other` builds another step, in place of `build`.
    """
    with gt.dry_run("h100") as report:
        dropout = GPT2Config().resid_pdrop if mode == "with dropout" else 0.0
        step, batch = other() if other else build(dropout=dropout)
        step = step if mode == "eager" else gt.compile(step)
        for _ in range(2):
            step(*batch)
        peak = report.peak_bytes
        report.reset()
        step(*batch)
    return {
        "launches": report.launches,
        "bytes moved": report.bytes_moved,
        "arithmetic": report.flops,
        "peak memory": max(peak, report.peak_bytes),
        "graph replays": report.graph_replays,
        "estimated time": report.estimated_seconds,
    }


def compile_seconds() -> list[float]:
    """In new processes: with an empty kernel cache, and then with a warm one."""
    command, root = [sys.executable, "-m", "benchmarks.reference_step"], Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"TRITON_CACHE_DIR": cache}
        return [float(subprocess.check_output(command, cwd=root, env=env)) for _ in range(2)]


if __name__ == "__main__":
    with gt.dry_run("h100", compile_kernels=True):
        eager_step, arguments = build()
        compiled_step, start = gt.compile(eager_step), time.perf_counter()
        for _ in range(2):
            compiled_step(*arguments)
        print(time.perf_counter() - start)
