"""Writes Triton for an elementwise program: a kernel, or a function for another kernel to call."""

import hashlib
import linecache
import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from gputensor.backends.cuda.launch import VECTOR_BYTES
from gputensor.core.dtypes import AnyDType, Kind, Scalar, bool_, u8
from gputensor.core.program import (
    Apply,
    Argument,
    Check,
    Constant,
    Convert,
    Load,
    Position,
    Program,
)
from gputensor.triton_kernels import common, scalar_math, tensor_lists, tiles

_KERNEL_GLOBALS = {
    "__name__": __name__,
    "triton": triton,
    "tl": tl,
    "libdevice": libdevice,
    "scalar_math": scalar_math,
    "common": common,
    "tensor_lists": tensor_lists,
    "tiles": tiles,
}


class KernelForm(NamedTuple):
    """What a generated kernel's source depends on. `single` marks inputs of one element.

    A program takes a run of BLOCK elements or, if `tiled`, a tile of the last two dims whose shape
    is BLOCK. Triton then gives each tensor the threads that suit it, and transposes between them.
    """

    program: Program
    single: tuple[bool, ...]
    guarded: bool
    tiled: bool = False

    @property
    def block_shape(self) -> str:
        return "BLOCK" if self.tiled else "(BLOCK,)"


class TableForm(NamedTuple):
    """A kernel over the rows of a table, as in `triton_kernels.tensor_lists`.

    The table's columns, of these `dtypes`, are the first `inputs` inputs and then the outputs; but
    the first `in_place` outputs are those inputs again. Later inputs are passed as arguments.
    """

    each: KernelForm
    dtypes: tuple[AnyDType, ...]
    inputs: int
    in_place: int


class TileForm(NamedTuple):
    """A function of one tile, as in `triton_kernels.tiles`.

    `varies` says of each loaded input whether it changes from row to row, and from column to
    column. An epilogue is handed input 0 and stores its results. Otherwise the result is returned.
    """

    program: Program
    varies: tuple[tuple[bool, bool], ...]
    epilogue: bool


@lru_cache(maxsize=4096)
def tile_function(form: TileForm) -> Any:
    name = f"{_identifier(form.program)}_tile"
    return _jit(name, _tile_source(name, form))


@lru_cache(maxsize=4096)
def elementwise_kernel(form: KernelForm) -> Any:
    name = f"{_identifier(form.program)}_kernel"
    return _jit(name, _source(name, form))


@lru_cache(maxsize=4096)
def table_kernel(form: TableForm) -> Any:
    name = f"{_identifier(form.each.program)}_each_kernel"
    return _jit(name, _table_source(name, form))


def _identifier(program: Program) -> str:
    return re.sub(r"\W", "_", program.name, flags=re.ASCII)


@lru_cache(maxsize=4096)
def _jit(name: str, source: str) -> Any:
    # Triton reads a kernel's source back through linecache.
    filename = f"<gputensor {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    namespace = dict(_KERNEL_GLOBALS)
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def _source(name: str, form: KernelForm) -> str:
    steps = form.program.steps
    parameters = ["sizes"] if form.tiled else ["count", "sizes"]
    if form.tiled:
        body = ["place, inside = common.locate_tile(sizes, BLOCK, INDEX)"]
        address = "{0} + common.tile_offsets(place, sizes, {0}_strides)"
    else:
        body = [
            "position = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)",
            "inside = position < count",
        ]
        address = "{0} + common.strided_offset(position, sizes, {0}_strides)"
    if form.guarded or any(isinstance(step, Check) for step in steps):
        parameters.append("faults")
    if form.guarded:
        body.append("inside = inside & (tl.load(faults) == 0)")
    for index, single in enumerate(form.single):
        parameters += [f"in{index}"] if single else [f"in{index}", f"in{index}_strides"]
    for index in range(len(form.program.results)):
        parameters += [f"out{index}", f"out{index}_strides"]
    parameters += [*_step_parameters(form.program), "BLOCK: tl.constexpr", "INDEX: tl.constexpr"]
    return _function(name, parameters, body + _statements(form, address.format))


def _table_source(name: str, form: TableForm) -> str:
    each, inputs, in_place = form.each, form.inputs, form.in_place
    in_names = [f"in{index}" for index in range(len(each.single))]
    out_names = [f"out{index}" for index in range(len(each.program.results))]
    scalars = _step_parameters(each.program)
    elements = _function(
        "elements",
        ["start", "end", *in_names, *out_names, *scalars, "BLOCK: tl.constexpr"],
        [
            "position = start + tl.arange(0, BLOCK)",
            "inside = position < end",
            *_statements(each, "{} + position".format),
        ],
    )

    body = ["row, first, count = tensor_lists.find_block(table, rows, BLOCK)"]
    if each.guarded:
        body.append("count = tl.where(tl.load(faults) == 0, count, 0)")
    for column, tensor in enumerate(in_names[:inputs] + out_names[in_place:]):
        single = column < inputs and each.single[column]
        stored = _type(u8 if form.dtypes[column] is bool_ else form.dtypes[column])
        where = f"0, {stored}, 1" if single else f"first, {stored}, {VECTOR_BYTES}"
        entry = f"table + {column + 1} * rows + row"
        body.append(f"{tensor} = tensor_lists.pointer_at({entry}, {where})")
    passed = ", ".join([*in_names, *in_names[:in_place], *out_names[in_place:], *scalars])
    body += [
        "whole = count // tensor_lists.RUN * tensor_lists.RUN",
        "if whole > 0:",
        f"    elements(0, whole, {passed}, BLOCK)",
        "if whole < count:",
        f"    elements(whole, count, {passed}, tensor_lists.RUN)",
    ]
    parameters = ["table", "rows", *["faults"] * each.guarded, *in_names[inputs:], *scalars]
    return elements + "\n\n" + _function(name, [*parameters, "BLOCK: tl.constexpr"], body)


def _tile_source(name: str, form: TileForm) -> str:
    program, first = form.program, int(form.epilogue)
    in_names = [f"in{first + index}" for index in range(len(form.varies))]
    out_names = [f"out{index}" for index in range(len(program.results)) if form.epilogue]
    body = [
        f"({', '.join([*in_names, *out_names, *_step_parameters(program)])},) = operands",
        "SHAPE: tl.constexpr = (place[0] + place[3]).shape",
        *(
            f"x{index} = tiles.load(in{index}, place, {by_row}, {by_column})"
            for index, (by_row, by_column) in enumerate(form.varies, first)
        ),
    ]
    # An output may be an input too, and the thread that stores an element may not have loaded it.
    if form.epilogue and form.varies:
        body.append("tiles.finish_loads(out0)")
    for number, step in enumerate(program.steps):
        if isinstance(step, Load):
            value = f"tl.broadcast_to(x{step.index}.to({_type(step.dtype)}), SHAPE)"
        else:
            value = _computed(number, program, "SHAPE")
        body.append(f"v{number} = {value}")
        stored = (out for out, result in zip(out_names, program.results) if result == number)
        body += [f"tiles.store({out}, place, v{number})" for out in stored]
    if not form.epilogue:
        body.append(f"return v{program.results[0]}")
    return _function(name, ["operands", "place", *["x0"] * first], body)


def _function(name: str, parameters: list[str], body: list[str]) -> str:
    header = f"@triton.jit\ndef {name}({', '.join(parameters)}):\n"
    return header + "".join(f"    {line}\n" for line in body)


def _step_parameters(program: Program) -> list[str]:
    return [
        f"site{number}" if isinstance(step, Check) else f"scalar{number}"
        for number, step in enumerate(program.steps)
        if isinstance(step, Check | Argument)
    ]


def _statements(form: KernelForm, address: Callable[[str], str]) -> list[str]:
    """Load, compute and store the elements at `position` that are `inside`."""
    body = []
    for number, step in enumerate(form.program.steps):
        if isinstance(step, Check):
            first, second = step.details
            body.append(
                f"common.report_fault(faults, site{number}, inside & v{step.failed}, "
                f"v{first}, v{second})"
            )
        else:
            body.append(f"v{number} = {_expression(number, form, address)}")
    # A result may overwrite an input that only another result needs, and which other threads load.
    if len(form.program.results) > 1 and not all(form.single):
        body.append("tl.debug_barrier()")
    for index, result in enumerate(form.program.results):
        stored = f"v{result}.to(out{index}.dtype.element_ty)"
        body.append(f"tl.store({address(f'out{index}')}, {stored}, inside)")
    return body


def _expression(number: int, form: KernelForm, address: Callable[[str], str]) -> str:
    match form.program.steps[number]:
        case Load(index, dtype) if form.single[index]:
            return _block(f"tl.load(in{index}).to({_type(dtype)})", dtype, form.block_shape)
        case Load(index, dtype):
            return f"tl.load({address(f'in{index}')}, inside, 0).to({_type(dtype)})"
        case Position(dtype):
            return f"position.to({_type(dtype)})"
    return _computed(number, form.program, form.block_shape)


def _computed(number: int, program: Program, shape: str) -> str:
    """Every value is a whole block, so that no function meets a mix of blocks and scalars."""
    match program.steps[number]:
        case Argument(_, dtype):
            return _block(f"scalar{number}.to({_type(dtype)})", dtype, shape)
        case Constant(value, dtype):
            return _block(_literal(value), dtype, shape)
        case Convert(source, dtype):
            if program.dtype_of(source).kind is Kind.FLOAT and dtype.kind is Kind.INT:
                least, most = dtype._int_range[0], dtype._int_range[-1]
                return f"scalar_math.saturate(v{source}, {_type(dtype)}, {least}, {most})"
            return f"v{source} != 0" if dtype is bool_ else f"v{source}.to({_type(dtype)})"
        case Apply(function, operands, _):
            on_ints = program.dtype_of(operands[-1]).kind is Kind.INT
            template = (on_ints and function.triton_int) or function.triton
            return template.format(*(f"v{operand}" for operand in operands))
        case step:
            raise AssertionError(f"{step} has no value")


def _block(value: str, dtype: AnyDType, shape: str) -> str:
    return f"tl.full({shape}, {value}, {_type(dtype)})"


def _type(dtype: AnyDType) -> str:
    return "tl.int1" if dtype is bool_ else f"tl.{dtype._long_name}"


def _literal(value: Scalar) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'
