"""Single ops beside PyTorch's: in bf16 on a GPU and on the emulator, in f32 on the CPU."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as torch_functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import gputensor as gt
from benchmarks import torch_gpt2
from benchmarks.packed_attention import DOCUMENTS, TOKENS, equal_documents
from benchmarks.results import Case, Mean, Result
from benchmarks.timing import Workload, check_close, op_seconds, to_torch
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
    in_f32: bool = False  # even on a GPU; neither side then uses TF32


def cases(device: str) -> dict[str, Case]:
    """Each shape is a case, so that a crash costs no other. What a step spends most on leads."""
    found: dict[str, Case] = {}
    if device != "cpu":
        found |= _attention_cases(device) | _matmul_cases(device)
        found["host time"] = partial(_host_time, device)
    n = 4096 // _SHRINK[device]
    # Backward runs only at the larger size, where the host is sure to keep ahead of the GPU.
    for rows in (8 * n, 2 * n) if device == "cuda" else (4 * n,):
        for name, (op, passes) in _streaming_ops(rows, n).items():
            if not op.backward or rows > 2 * n:
                name = f"{name}, {rows} x {n}"
                found[name] = partial(_streaming, name, op, passes, device)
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
        ours, theirs = op_seconds(workload, device)
        yield Result(name, ours, theirs)
        return
    count = prod(op.shapes[0])
    source = to_torch(gt.randn(count, dtype=gt.bf16, device=device), device)
    copy = partial(torch.empty_like(source).copy_, source)
    ours, theirs, copying = op_seconds([*workload, copy], device)
    rate = f"{passes * 2 * count / ours / 1e12:.2f} TB/s"
    yield Result(name, ours, copying * passes / 2, "a copy of as many bytes", 1 / 0.9, note=rate)
    yield Result(name, ours, theirs)


def _matmul_cases(device: str) -> dict[str, Case]:
    """The reference step's products (forward, and each gradient), two cubes, and `nn.Linear`'s."""
    step = [(16384, 768, 2304), (16384, 768, 768), (16384, 768, 3072), (16384, 3072, 768)]
    step += [(4096, 768, 50304)]
    cubes = [(4096, 4096, 4096), (8192, 8192, 8192)]
    if device == "emulated":
        step, cubes = step[:1], []
    mean = Mean("bf16 matmul at the step's shapes, geometric mean", 3 * len(step), 1 / 0.95)
    found: dict[str, Case] = {}
    for sizes in (*step, *cubes):
        rows, inputs, outputs = (max(size // _SHRINK[device], 16) for size in sizes)
        x, weight, grad = (rows, inputs), (outputs, inputs), (rows, outputs)
        ops = {
            "a @ b.T": Op([x, weight], lambda a, b: a @ b.T),
            "a @ b": Op([grad, weight], lambda a, b: a @ b),
            "a.T @ b": Op([grad, x], lambda a, b: a.T @ b),
        }
        if sizes in (step[0], *cubes[:1]):
            ops["a @ b.T in f32"] = ops["a @ b.T"]._replace(in_f32=True)
        for form, op in ops.items():
            name = f"matmul, {form}, {op.shapes}"
            part_of = mean if sizes in step and not op.in_f32 else None
            found[name] = partial(_matmul, name, op, 2 * rows * inputs * outputs, part_of, device)
    return found


def _matmul(name: str, op: Op, flops: int, mean: Mean | None, device: str) -> Iterator[Result]:
    ours, theirs = op_seconds(_checked(op, device), device)
    rate = f"{flops / ours / 1e12:.0f} TFLOP/s"
    yield Result(name, ours, theirs, "cuBLAS", note=rate, part_of=mean)


def _attention_cases(device: str) -> dict[str, Case]:
    found: dict[str, Case] = {}
    for head, backward in itertools.product((64, 128), (False, True)):
        shape = (1, 2, 32, head) if device == "emulated" else (16, 768 // head, 1024, head)
        name = f"causal attention{' with backward' * backward}, {shape}"
        found[name] = partial(_attention, name, shape, backward, device)
    shape = (1, 4, 64, 16) if device == "emulated" else (1, 32, TOKENS, 128)
    # On a CPU, flex attention has no backward pass.
    for backward in (False, True) if device == "cuda" else (False,):
        name = f"attention in {DOCUMENTS} packed documents{' with backward' * backward}, {shape}"
        found[name] = partial(_packed_attention, name, shape, backward, device)
    return found


def _attention(name: str, shape: Shape, backward: bool, device: str) -> Iterator[Result]:
    """Flash sets the target, and its figure stands even if cuDNN's then fails."""
    ours = partial(F.scaled_dot_product_attention, is_causal=True)
    for backend in torch_gpt2.BACKENDS if device == "cuda" else ["flash"]:  # a CPU has no cuDNN
        op = Op([shape] * 3, ours, partial(torch_gpt2.attention, backend), backward)
        mine, theirs = op_seconds(_checked(op, device), device)
        limit = 1.0 if backend == "flash" else None
        yield Result(name, mine, theirs, f"PyTorch's {backend} backend", limit)


def _packed_attention(name: str, shape: Shape, backward: bool, device: str) -> Iterator[Result]:
    """With four heads to a key head, as in Llama 3.1. Flex's block mask is made beforehand."""
    batch, heads, tokens, width = shape
    starts = equal_documents(tokens, DOCUMENTS, device)
    firsts = torch.tensor(starts.tolist()[0], device="cuda" if device == "cuda" else "cpu")

    def is_seen(_batch: Any, _head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (key >= firsts[query])

    blocks = create_block_mask(is_seen, None, None, tokens, tokens, firsts.device)
    flex = torch.compile(flex_attention, dynamic=False) if device == "cuda" else flex_attention
    ours = partial(F.scaled_dot_product_attention, is_causal=True, document_starts=starts)
    op = Op(
        [shape, *[(batch, heads // 4, tokens, width)] * 2],
        partial(ours, enable_gqa=True),
        partial(flex, block_mask=blocks, enable_gqa=True),
        backward,
    )
    mine, theirs = op_seconds(_checked(op, device), device)
    yield Result(name, mine, theirs, "PyTorch's flex attention", 1.0)


def _host_time(device: str) -> Iterator[Result]:
    ours, theirs = op_seconds(_checked(Op([(8,), (8,)], lambda a, b: a + b), device), device)
    yield Result("add of 8 elements", ours, theirs, limit=2.0)


def _checked(op: Op, device: str) -> Workload:
    dtype, their_op = gt.f32 if device == "cpu" or op.in_f32 else gt.bf16, op.theirs or op.ours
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
        check_close(mine, peer, 1e-4 if op.in_f32 else 1e-3 if device == "cpu" else 2e-2)
    return Workload(our_results, their_results)
