"""Single ops beside PyTorch's: in bf16 on a GPU and on the emulator, in f32 on the CPU."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as torch_functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import gputensor as gt
from benchmarks.results import Case, Result
from benchmarks.timing import Workload, check_close, median_seconds, to_torch
from gputensor.nn import functional as F

Shape = tuple[int, ...]

# The emulator runs the GPU's cases with every large size divided by this.
_SHRINK = {"cuda": 1, "cpu": 4, "emulated": 128}


class Op(NamedTuple):
    """Both functions take random tensors of these shapes. `backward` adds the gradients."""

    shapes: list[Shape]
    ours: Callable[..., Any]
    theirs: Callable[..., Any] | None = None  # None where the same code serves
    backward: bool = False


def cases(device: str) -> dict[str, Case]:
    n = 4096 // _SHRINK[device]
    found: dict[str, Case] = {}
    # Backward runs only at the larger size, where the host is sure to keep ahead of the GPU.
    for rows in (2 * n, 8 * n) if device == "cuda" else (4 * n,):
        for name, (op, passes) in _streaming_ops(rows, n).items():
            if not op.backward or rows > 2 * n:
                name = f"{name}, {rows} x {n}"
                found[name] = partial(_streaming, name, op, passes, device)
    if device != "cpu":
        found["matmul"] = partial(_matmuls, device)
        for head in (64, 128):
            found[f"attention, heads of {head}"] = partial(_attention, head, device)
        found["host time"] = partial(_host_time, device)
    return found


def _streaming_ops(rows: int, n: int) -> dict[str, tuple[Op, int]]:
    """Each with the number of times that it must read or write the large tensor."""
    wide, layer_norm = (rows, n), torch_functional.layer_norm
    labels = [row * 7919 % n for row in range(rows)]
    made: dict[type, Any] = {}

    def targets(x: Any) -> Any:
        if type(x) not in made:
            maker: Any = torch if isinstance(x, torch.Tensor) else gt
            made[type(x)] = maker.tensor(labels, device=x.device)
        return made[type(x)]

    rms = Op(
        [wide, (n,)],
        lambda x, weight: x.rms_norm(weight, 1e-6),
        lambda x, weight: torch_functional.rms_norm(x, (n,), weight, 1e-6),
    )
    norm = Op(
        [wide, (n,), (n,)],
        lambda x, weight, bias: F.layer_norm(x, (n,), weight, bias),
        lambda x, weight, bias: layer_norm(x, (n,), weight, bias),
    )
    loss = Op(
        [wide],
        lambda x: F.cross_entropy(x, targets(x)),
        lambda x: torch_functional.cross_entropy(x, targets(x)),
    )
    softmax = Op([wide], lambda x: x.softmax(-1))
    return {
        "add": (Op([wide, wide], lambda a, b: a + b), 3),
        "gelu": (Op([wide], lambda x: x.gelu_erf(), torch_functional.gelu), 2),
        "transposing copy": (Op([wide], lambda x: x.T.contiguous()), 2),
        "sum": (Op([wide], lambda x: x.sum()), 1),
        "sum of rows": (Op([wide], lambda x: x.sum(1)), 1),
        "sum of columns": (Op([wide], lambda x: x.sum(0)), 1),
        "softmax": (softmax, 2),
        "softmax of short rows": (softmax._replace(shapes=[(rows * n // 16, 16)]), 2),
        "rms_norm": (rms, 2),
        "layer_norm": (norm, 2),
        "cross_entropy": (loss, 1),
        "softmax with backward": (softmax._replace(backward=True), 5),
        "rms_norm with backward": (rms._replace(backward=True), 5),
        "layer_norm with backward": (norm._replace(backward=True), 5),
        "cross_entropy with backward": (loss._replace(backward=True), 3),
    }


def _streaming(name: str, op: Op, passes: int, device: str) -> Iterator[Result]:
    workload = _checked(op, device)
    if device == "cpu":
        yield Result(name, *_seconds(workload, device))
        return
    count = prod(op.shapes[0])
    source = to_torch(gt.randn(count, dtype=gt.bf16, device=device), device)
    copy = partial(torch.empty_like(source).copy_, source)
    ours, theirs, copying = _seconds([*workload, copy], device)
    rate = f"{passes * 2 * count / ours / 1e12:.2f} TB/s"
    yield Result(name, ours, copying * passes / 2, "a copy of as many bytes", 1 / 0.9, note=rate)
    yield Result(name, ours, theirs)


def _matmuls(device: str) -> Iterator[Result]:
    """Two cubes, and the reference step's products: forward, and for each gradient."""
    layers = [(16384, 768, 2304), (16384, 768, 768), (16384, 768, 3072), (16384, 3072, 768)]
    layers += [(4096, 768, 50304), (4096, 4096, 4096), (8192, 8192, 8192)]
    results = []
    for sizes in layers[: 1 if device == "emulated" else None]:
        rows, inputs, outputs = (max(size // _SHRINK[device], 16) for size in sizes)
        x, weight, grad = (rows, inputs), (outputs, inputs), (rows, outputs)
        for form, op in {
            "a @ b.T": Op([x, weight], lambda a, b: a @ b.T),
            "a @ b": Op([grad, weight], lambda a, b: a @ b),
            "a.T @ b": Op([grad, x], lambda a, b: a.T @ b),
        }.items():
            ours, theirs = _seconds(_checked(op, device), device)
            rate = f"{2 * rows * inputs * outputs / ours / 1e12:.0f} TFLOP/s"
            results.append(Result(f"{form}, {op.shapes}", ours, theirs, "cuBLAS", note=rate))
            yield results[-1]
    ours, theirs = map(statistics.geometric_mean, zip(*((r.ours, r.peer) for r in results)))
    yield Result("matmul, geometric mean", ours, theirs, "cuBLAS", 1 / 0.95)


def _attention(head: int, device: str) -> Iterator[Result]:
    shape = (1, 2, 32, head) if device == "emulated" else (16, 768 // head, 1024, head)
    ours, theirs = (
        partial(module.scaled_dot_product_attention, is_causal=True)
        for module in (F, torch_functional)
    )
    for backward in (False, True):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            times = _seconds(_checked(Op([shape] * 3, ours, theirs, backward), device), device)
        name = f"causal attention{' with backward' * backward}, {shape}"
        yield Result(name, times[0], times[1], "PyTorch's flash backend", 1.0)


def _host_time(device: str) -> Iterator[Result]:
    ours, theirs = _seconds(_checked(Op([(8,), (8,)], lambda a, b: a + b), device), device)
    yield Result("add of 8 elements", ours, theirs, limit=2.0)


def _seconds(works: Any, device: str) -> Any:
    brief = device == "emulated"
    return median_seconds(works, device, repeats=1 if brief else 7, seconds=0 if brief else 0.05)


def _checked(op: Op, device: str) -> Workload:
    dtype, their_op = gt.f32 if device == "cpu" else gt.bf16, op.theirs or op.ours
    ours = [gt.randn(s, dtype=dtype, device=device, requires_grad=op.backward) for s in op.shapes]
    theirs = [to_torch(x, device).requires_grad_(op.backward) for x in ours]
    seed = op.ours(*ours).randn_like()
    their_seed = to_torch(seed, device)

    def our_results() -> list[Any]:
        result = op.ours(*ours)
        grads = result.backward(seed) if op.backward else None
        return [result] if grads is None else [grads[x] for x in ours]

    def their_results() -> list[torch.Tensor]:
        result = their_op(*theirs)
        return list(torch.autograd.grad(result, theirs, their_seed)) if op.backward else [result]

    for mine, peer in zip(our_results(), their_results(), strict=True):
        check_close(mine, peer, 1e-3 if device == "cpu" else 2e-2)
    return Workload(our_results, their_results)
