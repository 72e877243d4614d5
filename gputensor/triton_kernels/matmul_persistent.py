"""The matrix product of halves on GPUs that have a tensor memory accelerator (TMA): sm_90 and up.

The tiles, their order, the splits and the epilogues are those of `matmul`. What differs:

- One thread asks the TMA for a whole block, which it fetches or stores while the others compute.
  It pads and clips at the edges, so no register holds an address or a mask.
- A program stays on its multiprocessor and takes tile after tile. The compiler joins the two loops
  into one, so the next tile's first blocks arrive during this one's epilogue.

A stack of matrices is (pointer, matrices, their stride, the stride that is not 1). An operand with
one matrix shares it with every batch.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.matmul import ONES, add_rows, in_slices, locate_tile, store_row_sums


@triton.jit
def matmul_persistent(
    a: tl.tuple,
    b: tl.tuple,
    extras: tl.tuple,
    outputs: tl.tuple,
    scalars: tl.tuple,
    row_sums: tl.tensor,
    tile_count: tl.tensor,
    batches: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    steps: tl.tensor,
    EPILOGUE: tl.constexpr,
    SLICE: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """The epilogue's operands are its `extras`, a stack for each of its `outputs`, and `scalars`.

    Every split takes all its `steps`, since only loops of one length are joined. What the last
    split loads from past the end of K is zeros.
    """
    a_blocks = _describe(a, m, k, BLOCK_M, BLOCK_K, A_TRANSPOSED)
    b_blocks = _describe(b, k, n, BLOCK_K, BLOCK_N, B_TRANSPOSED)
    described = [(_describe(output, m, n, BLOCK_M, SLICE, False),) for output in outputs]
    tl.assume(steps > 0)  # or the epilogue is compiled a second time, for an empty loop

    # The loads run some steps ahead of the epilogue. A count of its own spares it their registers.
    finished = tl.program_id(0)
    # With a second product in a joined loop, ptxas would wait after each matrix instruction.
    JOINED: tl.constexpr = row_sums is None
    for number in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=JOINED):
        matrix, tile_m, tile_n = locate_tile(number, m, n, BLOCK_M, BLOCK_N, tl.int32)
        split, batch = matrix // batches, matrix % batches
        a_matrix, b_matrix = tl.minimum(batch, a[1] - 1), tl.minimum(batch, b[1] - 1)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        sums = tl.zeros((BLOCK_M, ONES), tl.float32)
        for step in range(steps):
            depth = (split * steps + step) * BLOCK_K
            a_tile = _load(a_blocks, a_matrix, tile_m * BLOCK_M, depth, A_TRANSPOSED)
            b_tile = _load(b_blocks, b_matrix, depth, tile_n * BLOCK_N, B_TRANSPOSED)
            total = tl.dot(a_tile, b_tile, total)
            if row_sums is not None:
                sums = add_rows(a_tile, sums)

        result, down, across = locate_tile(finished, m, n, BLOCK_M, BLOCK_N, INDEX)
        finished += tl.num_programs(0)
        if row_sums is not None:
            row = down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
            store_row_sums(row_sums + result * m + row, sums, (row < m) & (across == 0))
        corner = (result, down * BLOCK_M, across * BLOCK_N)
        in_slices(extras + described + scalars, corner, m, n, total, EPILOGUE, SLICE)


@triton.jit
def _describe(
    stack: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor_descriptor:
    """A descriptor's last dim must run along memory, so a transposed matrix is described as is."""
    if TRANSPOSED:
        return _describe(stack, columns, rows, COLUMNS, ROWS, False)
    else:
        return tl.make_tensor_descriptor(
            stack[0], [stack[1], rows, columns], [stack[2], stack[3], 1], [1, ROWS, COLUMNS]
        )


@triton.jit
def _load(
    blocks: tl.tensor_descriptor,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """The tensor cores read halves from shared memory in either order, so transposing is free."""
    if TRANSPOSED:
        return _load(blocks, matrix, column, row, False).T
    else:
        block = blocks.load([matrix, row, column])
        return block.reshape(block.shape[1], block.shape[2])
