"""Where a kernel's sums go: into a tensor or through an elementwise program, perhaps in parts."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from gputensor.backends.cuda.codegen import TileForm, tile_function
from gputensor.backends.cuda.launch import Argument, Int, Operand, Pointer
from gputensor.backends.cuda.plan import Plan, hinted, reads, writes
from gputensor.backends.cuda.planners.elementwise import scalar_arguments
from gputensor.backends.cuda.planners.reductions import plan_sum_of_parts
from gputensor.backends.cuda.planners.tiling import hint_stride, tile_index_type, vector_length
from gputensor.core.layout import Layout, row_major
from gputensor.core.program import Program
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels import results as kernels

# (the most splits that it is for, how many of them a tile holds, its other side).
_FINISHING_TILES = ((16, 4, 1024), (128, 32, 64), (2**31, 256, 8))


class Result(NamedTuple):
    """Tensors of one shape (rows, n). With no program, there is just one contiguous output."""

    outputs: Sequence[Operand]
    extras: Sequence[Operand] = ()
    program: Program | None = None

    @property
    def tensors(self) -> tuple[Operand, ...]:
        return *self.extras, *self.outputs

    @property
    def elements(self) -> int:
        return prod(self.outputs[0].shape)

    @property
    def width(self) -> Int:
        return Int(self.outputs[0].shape[-1], max(map(_vector_length, self.tensors)))

    @property
    def vectorized(self) -> bool:
        """Whether whole tiles can all be loaded and stored 16 bytes at a time."""
        whole = [*(x for x in self.extras if all(x.strides)), *self.outputs]
        return all(x.aligned and _vector_length(x) > 1 for x in whole)

    def overhang(self, rows: int, columns: int) -> int:
        return max(rows * x.strides[0] + columns * x.strides[1] for x in self.tensors)

    def arguments(self) -> dict[str, Any]:
        if self.program is None:
            return {"out": writes(self.outputs[0]), "EPILOGUE": None}
        pointers = *map(reads, self.extras), *map(writes, self.outputs)
        varies = tuple((x.strides[0] != 0, x.strides[1] != 0) for x in self.extras)
        return {
            "out": (*map(_tensor, pointers), *scalar_arguments(self.program).values()),
            "EPILOGUE": tile_function(TileForm(self.program, varies, True)),
        }


def stacked(contiguous: Operand) -> Operand:
    *rows, n = contiguous.shape
    return contiguous.viewed(row_major((prod(rows), n))._replace(offset=contiguous.layout.offset))


def plan_finish(
    plan: Plan, parts: Operand, result: Result, second: tuple[Operand, Operand] | None = None
) -> None:
    """Add up `parts` (splits, count). `second` is other parts, no wider, and their output."""
    if result.program is None and second is None:
        (out,) = result.outputs
        plan_sum_of_parts(
            plan, parts, out.viewed(Layout((result.elements,), (1,), out.layout.offset))
        )
        return
    splits, width = parts.shape[0], result.width
    height, block = next(tile for most, *tile in _FINISHING_TILES if splits <= most)
    beyond = max(height * result.elements, result.overhang(ceil_div(block, width.value), 0))
    plan.launch(
        kernels.finish_splits,
        ceil_div(result.elements, block),
        parts=reads(parts),
        count=Int(result.elements, width.multiple_of),
        width=width,
        second=second and (reads(second[0]), writes(second[1]), hinted(second[1].shape[0])),
        splits=splits,
        SPLITS=height,
        BLOCK=block,
        INDEX=tile_index_type(beyond, parts, *result.tensors),
        **result.arguments(),
    )


def _vector_length(x: Operand) -> int:
    return vector_length(x.dtype, x.shape[1], *x.strides) if x.strides[1] == 1 else 1


def _tensor(pointer: Pointer) -> Argument:
    length = _vector_length(pointer.operand)
    row_stride, column_stride = pointer.operand.strides
    return pointer, (Int(row_stride, length),), (hint_stride(column_stride, length),)
