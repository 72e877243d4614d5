"""Work at its usual size and at ten times that, to show that cost grows no faster than work."""

import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F

Work = Callable[[], object]


class Scaled(NamedTuple):
    """`build` takes the size. At ten times `usual`, there is `work` times as much to do."""

    build: Callable[[int], Work]
    usual: int
    work: int = 10


def _elements(rows: int) -> Work:
    x, scale = gt.randn((rows, 1024), requires_grad=True), gt.ones(1024)
    return lambda: (x.gelu().rms_norm(scale, 1e-6).softmax(-1) * x).sum().backward()


def _chain(depth: int, x: gt.FloatTensor) -> gt.GradStore:
    y = x
    for _ in range(depth):
        y = (y * x).tanh()
    return y.sum().backward()


def _graph_depth(depth: int) -> Work:
    return partial(_chain, depth, gt.ones(8, requires_grad=True))


def _traced_depth(depth: int) -> Work:
    x = gt.ones(8, requires_grad=True)
    return lambda: gt.compile(lambda x: _chain(depth, x)[x])(x)


def _sequence_length(length: int) -> Work:
    q, k, v = (gt.randn((1, 4, length, 64), requires_grad=True) for _ in range(3))
    return lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True).backward()


def _parameters(width: int, compiled: bool, layers: int) -> Work:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer, x = gt.optim.AdamW(model.parameters()), gt.randn((8, width))

    def step(x: gt.FloatTensor) -> None:
        grads = (model(x) - x).sqr().mean().backward()
        grads.clip_grad_norm(1.0)
        optimizer.step(grads)

    return partial(gt.compile(step) if compiled else step, x)


ALL = {
    "elements": Scaled(_elements, 8192),
    "graph depth": Scaled(_graph_depth, 5000),
    "graph depth, traced": Scaled(_traced_depth, 100),
    "sequence length": Scaled(_sequence_length, 1024, work=100),
    "parameters, in large tensors": Scaled(partial(_parameters, 1024, False), 8),
    "parameters, in small tensors": Scaled(partial(_parameters, 16, False), 100),
    "parameters, in small tensors, compiled": Scaled(partial(_parameters, 16, True), 100),
}


def peak_bytes(scaled: Scaled, size: int) -> int:
    """All that Python and NumPy allocate to build the work and do it twice on the CPU."""
    tracemalloc.start()
    try:
        with gt.Device("cpu"):
            work = scaled.build(size)
            work(), work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def counted(scaled: Scaled, size: int) -> dict[str, int]:
    """The same work in a dry run for an H100."""
    with gt.dry_run("h100") as report:
        scaled.build(size)()
    return {"bytes moved": report.bytes_moved, "peak memory": report.peak_bytes}
