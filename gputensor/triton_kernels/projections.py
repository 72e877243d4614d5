"""A few rows times several weights, as when a decoding step finds its query, key and value.

Each weight is read once, so memory sets the speed, and for a small model the launches do. So one
launch takes all the weights, and each of its programs normalizes the rows for itself.

A matrix is (pointer, row stride, column stride), and a vector is (pointer, stride). A part is (its
first program, its width n, its weights as (n, k) matrices, the operands of its epilogue, and that
function). A part with two weights, such as a gate and what it gates, has both products in hand.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import widen


@triton.jit
def project(
    x: tl.tuple,
    eps: tl.tensor,
    gain: tl.tuple,
    bias: tl.tuple,
    parts: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    CENTERED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ONE_STEP: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Without `eps` there is no norm. It is a layer norm if CENTERED, and otherwise an RMS norm."""
    row, depth = tl.arange(0, ROWS).to(INDEX)[:, None], tl.arange(0, BLOCK_K).to(INDEX)[None, :]
    for PART in tl.static_range(len(parts)):
        n = parts[PART][1]
        number = tl.program_id(0).to(INDEX) - parts[PART][0]
        if (number >= 0) & (number < tl.cdiv(n, BLOCK_N)):
            line = number * BLOCK_N + tl.arange(0, BLOCK_N)
            # The weights are on their way while the norm's sums are taken.
            ahead = _load_each(parts[PART][2], line[:, None], n, depth, k)
            if eps is not None:
                mean, scale = _moments(x, row, rows, depth, k, eps, CENTERED)
            sums = [
                tl.zeros((BLOCK_N, BLOCK_K) if ROWS == 1 else (ROWS, BLOCK_N), tl.float32)
                for _ in ahead
            ]
            for first in range(0, BLOCK_K if ONE_STEP else k, BLOCK_K):
                tiles, column = ahead, first + depth
                if not ONE_STEP:
                    ahead = _load_each(parts[PART][2], line[:, None], n, column + BLOCK_K, k)
                factors = _load(x, row, rows, column, k)
                if eps is not None:
                    normed = _affine((widen(factors) - mean) * scale, gain, bias, column, k)
                    factors = tl.where(column < k, normed, 0).to(factors.dtype)
                sums = _multiply_add(factors, tiles, sums, PRECISION)
            if ROWS == 1:
                products = [tl.sum(terms, 1)[None, :] for terms in sums]
            else:
                products = sums
            place = row, (n,), row < rows, line[None, :], (n,), line[None, :] < n
            _finish(parts[PART][3], place, products, parts[PART][4])


@triton.jit
def _load(
    matrix: tl.tuple, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    addresses = matrix[0] + row * matrix[1] + column * matrix[2]
    return tl.load(addresses, (row < rows) & (column < columns), 0)


@triton.jit
def _load_each(
    weights: tl.tuple, line: tl.tensor, n: tl.tensor, column: tl.tensor, k: tl.tensor
) -> tl.tuple:
    return [_load((weight[0], weight[1], 1), line, n, column, k) for weight in weights]


@triton.jit
def _moments(
    x: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    k: tl.tensor,
    eps: tl.tensor,
    CENTERED: tl.constexpr,
) -> tl.tuple:
    """Each row's mean, or 0, and the inverse of its deviation from that."""
    mean = tl.zeros(row.shape, tl.float32)
    if CENTERED:
        terms = tl.zeros((row + depth).shape, tl.float32)
        for first in range(0, k, depth.numel):
            terms += widen(_load(x, row, rows, first + depth, k))
        mean = tl.sum(terms, 1, keep_dims=True) / k
    squares = tl.zeros((row + depth).shape, tl.float32)
    for first in range(0, k, depth.numel):
        offsets = widen(_load(x, row, rows, first + depth, k)) - mean
        squares += tl.where(first + depth < k, offsets * offsets, 0)
    return mean, tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / k + eps)


@triton.jit
def _affine(
    values: tl.tensor, gain: tl.tuple, bias: tl.tuple, column: tl.tensor, k: tl.tensor
) -> tl.tensor:
    if gain is not None:
        values *= widen(tl.load(gain[0] + column * gain[1], column < k, 0))
    if bias is not None:
        values += widen(tl.load(bias[0] + column * bias[1], column < k, 0))
    return values


@triton.jit
def _multiply_add(
    factors: tl.tensor, tiles: tl.tuple, sums: tl.tuple, PRECISION: tl.constexpr
) -> tl.tuple:
    """One row's terms stay apart until the end. More rows go through the tensor cores."""
    added: tl.tuple = ()
    for number in tl.static_range(len(tiles)):
        if factors.shape[0] == 1:
            total = sums[number] + widen(tiles[number]) * widen(factors)
        else:
            total = tl.dot(factors, tiles[number].T, sums[number], input_precision=PRECISION)
        added = added + (total,)
    return added


@triton.jit
def _finish(
    operands: tl.tuple, place: tl.tuple, products: tl.tuple, EPILOGUE: tl.constexpr
) -> None:
    EPILOGUE(operands, place, products, None)
