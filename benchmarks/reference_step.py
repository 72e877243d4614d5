"""The reference step: GPT-2 124M, batch 16 x 1024, bf16, with clipping and AdamW.

As a command, it counts the step's work in a dry run and times tracing and compiling it. With
--measure it times the step itself, on the GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import gputensor as gt
from gputensor.models import GPT2, GPT2Config

BATCH, CONTEXT = 16, 1024

Step = Callable[[gt.IntTensor, gt.IntTensor], gt.FloatTensor]


def build(layers: int = 12) -> tuple[Step, list[gt.IntTensor]]:
    """The step and its arguments, on the default device."""
    config = GPT2Config(n_layer=layers, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    model = GPT2(config, dtype=gt.bf16)
    optimizer = gt.optim.AdamW(model.parameters())

    def step(ids: gt.IntTensor, targets: gt.IntTensor) -> gt.FloatTensor:
        loss = model.loss(ids, targets)
        grads = loss.backward()
        grads.clip_grad_norm(1.0)
        optimizer.step(grads)
        return loss

    return step, [gt.randint(0, config.vocab_size, (BATCH, CONTEXT)) for _ in range(2)]


def count(gpu: str, compiled: bool) -> str:
    with gt.dry_run(gpu, compile_kernels=compiled) as report:
        step, batch = build()
        step = gt.compile(step) if compiled else step
        start = time.perf_counter()
        for _ in range(2):
            step(*batch)
        seconds, peak = time.perf_counter() - start, report.peak_bytes
        report.reset()
        step(*batch)
    counts = (
        f"{report.launches} launches, {report.bytes_moved / 1e9:.1f} GB moved, "
        f"{report.flops / 1e12:.2f} TFLOP, {max(peak, report.peak_bytes) / 1e9:.2f} GB at the peak"
    )
    return f"{counts}; traced twice and compiled in {seconds:.1f} s" if compiled else counts


def measure(compiled: bool, device: str = "cuda") -> str:
    with gt.Device(device):
        gt.manual_seed(0)
        step, batch = build()
        step = gt.compile(step) if compiled else step
        losses, seconds = [], []
        for _ in range(20):
            start = time.perf_counter()
            losses.append(step(*batch).item())
            seconds.append(time.perf_counter() - start)
    if not losses[-1] < losses[0]:
        raise ArithmeticError(f"the loss on one repeated batch did not fall: {losses}")
    rate = BATCH * CONTEXT / statistics.median(seconds[5:])
    return f"{rate:,.0f} tokens/s; the loss went from {losses[0]:.3f} to {losses[-1]:.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="h100", help="the GPU to count for (default: h100)")
    parser.add_argument("--measure", action="store_true")
    arguments = parser.parse_args()
    for name, flag in (("compiled", True), ("eager", False)):
        if arguments.measure:
            print(f"{name}, measured: {measure(flag)}")
        else:
            print(f"{name}, counted for {arguments.gpu}: {count(arguments.gpu, flag)}")
