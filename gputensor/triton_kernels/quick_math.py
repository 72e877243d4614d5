"""Functions of f32 for a matmul's epilogue, on sm_80 and later.

The tensor cores stand idle meanwhile, and there are too few warps to hide a stall. libdevice
branches on each element, which stops the assembler from interleaving them; these never do. They
are good to about 1e-6 of the result.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from gputensor.triton_kernels.common import quick_exp


@triton.jit
def round_bf16(x: tl.tensor) -> tl.tensor:
    """In pairs, since converting one value alone runs at a quarter of the speed."""
    return tl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x], tl.bfloat16, True, 2
    ).to(tl.float32)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return _reciprocal(1.0 + quick_exp(x * -1.0))


@triton.jit
def sigmoid_of_series(x: tl.tensor, TERMS: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    """Of x times a polynomial in x², highest power first, which holds for x² up to MOST."""
    square = tl.minimum(x * x, MOST)
    total = tl.full(x.shape, TERMS[0], tl.float32)
    for power in tl.static_range(1, len(TERMS)):
        total = total * square + TERMS[power]
    return sigmoid(x * total)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the sigmoid would cancel, and Taylor's series takes over."""
    square = x * x
    series = 1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(square < 1 / 16, x * series, 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The ratio makes up for what adding 1 has rounded away."""
    total = 1.0 + x
    ratio = tl.where(x < 1.0, x * _reciprocal(total - 1.0), 1.0)
    return tl.where(total == 1.0, x, libdevice.log(total) * ratio)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """One correction by the remainder makes 49 / 49 exactly 1."""
    rough = a / b
    step = tl.fma(rough * -1.0, b, a) * _reciprocal(b)
    return _corrected(rough, step)


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    inverse = libdevice.rsqrt(x)
    rough = tl.where((x == 0.0) | (inverse == 0.0), x, x * inverse)
    return _corrected(rough, tl.fma(rough * -1.0, rough, x) * (0.5 * inverse))


@triton.jit
def _corrected(rough: tl.tensor, step: tl.tensor) -> tl.tensor:
    """At zeros and infinities the step is not a small number, and `rough` is right as it is."""
    return tl.where(tl.abs(step) < tl.abs(rough), rough + step, rough)
