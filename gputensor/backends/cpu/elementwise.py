"""Runs an elementwise program in the way that suits the size of its arrays."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from gputensor.backends.cpu import threads
from gputensor.backends.cpu.arrays import computes, convert
from gputensor.backends.cpu.small_maps import reader_of, writer_of
from gputensor.core import program as ir
from gputensor.core.dtypes import Array
from gputensor.core.primitives import Pointwise


@computes(Pointwise)
def run_map(primitive: Pointwise, *operands: Any) -> None:
    routine_of(primitive)(*operands)


def result_of_map(
    program: ir.LoweredExpr, inputs: Sequence[Array], scalars: Sequence[Any]
) -> Array:
    """The one result of a program with no Position, on inputs of one shape. It may be an input."""
    result, shape = np.asarray(reader_of(program)(*inputs, *scalars)), inputs[0].shape
    return result if result.shape == shape else np.broadcast_to(result, shape)  # if it uses none


@lru_cache(maxsize=4096)
def routine_of(primitive: Pointwise) -> Callable[..., None]:
    """Takes the inputs, the outputs, then the scalars."""
    program = primitive.program
    # A check must fail before anything is written, and positions count over the whole output.
    if any(isinstance(step, ir.Check | ir.Position) for step in program.steps):
        return writer_of(program)
    input_count = sum(isinstance(step, ir.Load) for step in program.steps)
    return writer_of(program, partial(run_large_map, program, input_count))


# Large arrays go block by block, in place wherever they can.

_QUICK = (np.add, np.subtract, np.multiply, np.divide, np.negative, np.copyto)


class _NumpyCall(NamedTuple):
    """The numbers are those of slots: one for each step's value, then one for each output."""

    function: Callable[..., Any]
    operands: tuple[int, ...]
    result: int
    dead: tuple[int, ...] = ()  # freed afterwards, so that their memory is reused while warm


class _PlanKey(NamedTuple):
    """What a plan depends on. An input is named by its step's number."""

    uniform: frozenset[int]  # inputs with one value for all elements
    copied: frozenset[int]  # inputs that each block first copies into their step's dtype
    overlaps: tuple[frozenset[int], ...]  # for each output, the other inputs that it may replace
    exact: tuple[bool, ...]  # whether it has its step's dtype


def run_large_map(program: ir.LoweredExpr, input_count: int, operands: Sequence[Any]) -> None:
    """The program has no Check and no Position. Operands are inputs, outputs, then scalars."""
    first_scalar = input_count + len(program.results)
    outputs = operands[input_count:first_scalar]
    shape = outputs[0].shape
    shared: list[Any] = [None] * (len(program.steps) + len(outputs))
    arrays, uniform, copied = {}, set(), set()
    for number, step in enumerate(program.steps):
        if isinstance(step, ir.Argument):
            shared[number] = step.dtype._numpy.type(operands[first_scalar + step.index])
        elif isinstance(step, ir.Constant):
            shared[number] = step.dtype._numpy.type(step.value)
        elif isinstance(step, ir.Load):
            x = operands[step.index]
            if x.size == 1 or not any(x.strides):
                shared[number] = x.flat[:1].astype(step.dtype._numpy)[0]
                uniform.add(number)
                continue
            arrays[number] = x if x.shape == shape else np.broadcast_to(x, shape)
            # A result that is just an input could be overwritten by an earlier one.
            if x.dtype != step.dtype._numpy or (number in program.results and len(outputs) > 1):
                copied.add(number)
    read = arrays.keys() - copied
    overlaps = [frozenset(n for n in read if np.may_share_memory(arrays[n], o)) for o in outputs]
    exact = [out.dtype == program.dtype_of(n)._numpy for out, n in zip(outputs, program.results)]
    key = _PlanKey(frozenset(uniform), frozenset(copied), tuple(overlaps), tuple(exact))
    once, each_block = _plan(program, key)
    _run(once, shared)

    arrays.update(enumerate(outputs, len(program.steps)))
    if not outputs[0].flags.c_contiguous:
        order = threads.in_memory_order(outputs[0])
        arrays = {slot: array.transpose(order) for slot, array in arrays.items()}
        shape = tuple(shape[dim] for dim in order)

    def run_block(index: threads.Index) -> None:
        slots = shared.copy()
        for slot, array in arrays.items():
            slots[slot] = array[index]
        _run(each_block, slots)

    is_quick = len(each_block) == 1 and each_block[0].function in _QUICK
    threads.in_parallel(
        run_block, threads.blocks(shape, threads.SINGLE_PASS_SHARE if is_quick else threads.SHARE)
    )


def _run(instructions: list[_NumpyCall], slots: list[Any]) -> None:
    for function, operands, result, dead in instructions:
        slots[result] = function(*[slots[slot] for slot in operands])
        for slot in dead:
            slots[slot] = None


@lru_cache(maxsize=1024)
def _plan(program: ir.LoweredExpr, key: _PlanKey) -> tuple[list[_NumpyCall], list[_NumpyCall]]:
    """The instructions for values that all elements share, and those for each block."""
    steps, dtype_of = program.steps, program.dtype_of
    work = {
        n: _work_of(step) for n, step in enumerate(steps) if isinstance(step, ir.Apply | ir.Convert)
    }
    last_use = {operand: n for n, (_, operands) in work.items() for operand in operands}
    last_use |= dict.fromkeys(program.results, len(steps))
    varying = {n for n, step in enumerate(steps) if isinstance(step, ir.Load)} - key.uniform
    temporary = set(key.copied)
    unwritten = dict(enumerate(program.results))
    once = []
    each_block = [_NumpyCall(partial(_copy, dtype=dtype_of(n)._numpy), (n,), n) for n in temporary]
    for n, (function, operands) in work.items():
        if varying.isdisjoint(operands):
            once.append(_NumpyCall(function, operands, n))
            continue
        varying.add(n)
        dead = tuple(slot for slot in operands if slot in temporary and last_use[slot] == n)
        temporary.add(n)
        if isinstance(function, np.ufunc):
            homes = [slot for slot in dead if dtype_of(slot) is dtype_of(n)]
            for place, result in unwritten.items():
                is_free = all(last_use.get(load, n) <= n for load in key.overlaps[place])
                if result == n and key.exact[place] and is_free:
                    homes = [len(steps) + place]
                    del unwritten[place]
                    break
            function, operands = _into(function) if homes else function, (*operands, *homes[:1])
        elif function is np.where and dtype_of(operands[1]) is dtype_of(operands[2]):
            function = _pick
        each_block.append(_NumpyCall(function, operands, n, dead))
    for place, result in unwritten.items():
        slot = len(steps) + place
        store = np.copyto if key.exact[place] else partial(np.copyto, casting="unsafe")
        each_block.append(_NumpyCall(store, (slot, result), slot))
    return once, each_block


def _work_of(step: ir.Apply | ir.Convert) -> tuple[Callable[..., Any], tuple[int, ...]]:
    if isinstance(step, ir.Apply):
        return step.function.numpy, step.operands
    return partial(convert, dtype=step.dtype), (step.source,)


def _into(ufunc: np.ufunc) -> Callable[..., Any]:
    """The ufunc with its output as one more argument, which NumPy deprecates for these two."""
    if ufunc in (np.maximum, np.minimum):
        return lambda a, b, out: ufunc(a, b, out=out)
    return ufunc


def _copy(x: Array, dtype: np.dtype[Any]) -> Array:
    return x.astype(dtype)


def _pick(mask: Array, a: Array, b: Array) -> Array:
    """np.where without its branches, which make it five times slower on an irregular mask."""
    bits = f"u{a.itemsize}"
    chosen: Array = (a.view(bits) ^ b.view(bits)) * mask
    chosen ^= b.view(bits)
    return chosen.view(a.dtype)
