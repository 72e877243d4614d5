"""Times the kernels' blocks for production shapes on this GPU, and writes the table that ships.

Untuned runs on such a GPU then take those blocks. It needs about 20 GB of the GPU's memory.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import triton

import gputensor as gt
from benchmarks.reference_step import build
from gputensor.backends.cuda.backend import CudaBackend
from gputensor.backends.cuda.tuning import cache
from gputensor.backends.cuda.tuning.tuner import EARLY_START
from gputensor.io.atomic import write_text
from gputensor.nn import functional as F


def square_product(size: int, transposes: str) -> None:
    x = gt.randn((size, size), dtype=gt.bf16)
    a, b = (x.T if letter == "t" else x for letter in transposes)
    a @ b


def attention(batch: int, heads: int, tokens: int, width: int) -> None:
    x = gt.randn((batch, heads, tokens, width), dtype=gt.bf16, requires_grad=True)
    _ = F.scaled_dot_product_attention(x, x, x, is_causal=True).backward(x.detach())


def reference_step(compiled: bool) -> None:
    # Layers have the same shapes, but a compiled step groups the gradients of several.
    step, batch = build(layers=12 if compiled else 1)
    (gt.compile(step) if compiled else step)(*batch)


def resnet_convolutions(batch: int, side: int) -> None:
    """ResNet-18's, as (channels, filters, the input's side, the window, the stride)."""
    layers = [(3, 64, side, 7, 2), (64, 64, side // 4, 3, 1)]
    for channels, length in ((64, side // 4), (128, side // 8), (256, side // 16)):
        layers += [(channels, 2 * channels, length, window, 2) for window in (1, 3)]
        layers.append((2 * channels, 2 * channels, length // 2, 3, 1))
    for channels, filters, length, window, stride in layers:
        x, weight = (
            gt.randn(shape, dtype=gt.bf16, requires_grad=True)
            for shape in ((batch, channels, length, length), (filters, channels, window, window))
        )
        out = F.conv2d(x, weight, stride=stride, padding=window // 2)
        _ = out.backward(out.detach())


def is_early_start_faster(backend: CudaBackend) -> bool:
    """The whole step judges this better than the tuner's own probe of two launches."""
    step, batch = build()
    steps = []
    for choice in (False, True):
        backend.tuner.chosen[EARLY_START] = repr(choice)
        steps.append(partial(gt.compile(step), *batch))
        for _ in range(4):
            steps[-1]()
    # Queued back to back, so that the GPU never waits for the host.
    readings = [backend.timed(each) for _ in range(20) for each in steps]
    seconds = [reading() for reading in readings if reading]
    in_turn, early = statistics.median(seconds[::2]), statistics.median(seconds[1::2])
    print(f"the reference step: {in_turn * 1e3:.2f} ms, and {early * 1e3:.2f} with early starts")
    return early < 0.995 * in_turn


def workloads(smoke: bool) -> Iterator[Callable[[], None]]:
    if smoke:
        yield partial(square_product, 16, "nn")
        return
    for size, transposes in itertools.product((4096, 8192), ("nn", "nt", "tn")):
        yield partial(square_product, size, transposes)
    yield from (partial(reference_step, compiled) for compiled in (True, False))
    for (batch, tokens), width in itertools.product(((16, 1024), (4, 4096)), (64, 128)):
        yield partial(attention, batch, 12, tokens, width)
    yield partial(resnet_convolutions, 256, 224)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=cache.FOLDER, help="the folder for the table")
    parser.add_argument("--smoke", action="store_true", help="one tiny shape, to try the command")
    arguments = parser.parse_args()
    if arguments.smoke and arguments.out == cache.FOLDER:
        parser.error("--smoke would replace the shipped table; give it another --out")
    with gt.Device("cuda") as device:
        backend = device._backend
        assert isinstance(backend, CudaBackend)
        backend.tuner.uses_cache = False
        gt.set_tuning(True)
        for work in workloads(arguments.smoke):
            work()
            gt.synchronize()
            print(f"{len(backend.tuner.chosen)} problems timed", flush=True)
        if backend.runtime.can_start_early and not arguments.smoke:
            backend.tuner.chosen[EARLY_START] = repr(is_early_start_faster(backend))
    gpu = backend.runtime.gpu
    path = arguments.out / cache.file_name(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    measured_on = f"{gpu.name}, Triton {triton.__version__}"
    write_text(path, cache.table_text(backend.tuner.chosen, measured_on))
    print(f"wrote {path}")


if __name__ == "__main__":
    try:
        main()
    except gt.DeviceError as error:
        raise SystemExit(str(error)) from None
