"""Weights in 4 bits: making them, expanding them, and multiplying a few rows by them."""

from math import prod

from gputensor.backends.cuda.launch import Int, Operand
from gputensor.backends.cuda.plan import Plan, hinted, index_type, plans, reads, writes
from gputensor.backends.cuda.planners.tiling import tile_index_type
from gputensor.backends.cuda.time_model import Instructions
from gputensor.core import primitives as prims
from gputensor.core.layout import ceil_div
from gputensor.core.primitives import NF4_BLOCK, NF4_PER_WORD
from gputensor.triton_kernels import nf4 as kernels

_BLOCKS = 32  # that a program quantizes
# That a program expands. With more than one for each thread, they pass through shared memory.
_WORDS = 128
_COLUMNS = 4
_FOR_EACH_WEIGHT = Instructions(11)  # in `matvec_nf4`, which they limit more than its bytes do


@plans(prims.QuantizeNF4)
def plan_quantize(
    plan: Plan,
    _: prims.QuantizeNF4,
    weight: Operand,
    levels: Operand,
    codes: Operand,
    scales: Operand,
) -> None:
    plan.launch(
        kernels.quantize_nf4,
        ceil_div(scales.shape[0], _BLOCKS),
        weight=reads(weight),
        levels=reads(levels),
        codes=writes(codes),
        scales=writes(scales),
        count=hinted(prod(weight.shape)),
        BLOCKS=_BLOCKS,
        INDEX=index_type(weight),
    )


@plans(prims.DequantizeNF4)
def plan_dequantize(plan: Plan, _: prims.DequantizeNF4, *operands: Operand) -> None:
    *weight, out = operands
    count = prod(out.shape)
    plan.launch(
        kernels.dequantize_nf4,
        ceil_div(count, _WORDS * NF4_PER_WORD),
        weight=tuple(map(reads, weight)),
        out=writes(out),
        count=hinted(count),
        WORDS=_WORDS,
        INDEX=index_type(out),
    )


@plans(prims.MatvecNF4)
def plan_matvec_nf4(plan: Plan, _: prims.MatvecNF4, x: Operand, *operands: Operand) -> None:
    codes, scales, levels, *addends, out = operands
    (rows, k), n = x.shape, out.shape[1]
    programs = rows * ceil_div(n, _COLUMNS)
    plan.launch(
        kernels.matvec_nf4,
        programs,
        stages=1,
        multiply_adds=rows * n * k,
        clocks=_FOR_EACH_WEIGHT.clocks(ceil_div(programs, plan.gpu.multiprocessors) * _COLUMNS * k),
        x=reads(x),
        weight=(reads(codes), reads(scales), reads(levels)),
        addends=tuple((reads(addend), *addend.strides) for addend in addends),
        out=writes(out),
        rows=rows,
        n=n,
        words=Int(k // NF4_PER_WORD, NF4_BLOCK // NF4_PER_WORD),
        BLOCK_N=_COLUMNS,
        WORDS=_WORDS,
        INDEX=tile_index_type(_COLUMNS * k, x, *operands),
    )
