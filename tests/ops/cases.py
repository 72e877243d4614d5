"""The dtypes, layouts and values that each row of the op table is tried on."""

import random
from contextlib import contextmanager
from functools import lru_cache
from math import prod
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

import gputensor as gt
from gputensor.backends.cpu.arrays import BLOCK as CPU_BLOCK
from gputensor.core.layout import Layout
from gputensor.core.tensor import alias
from tests.ops.table.op import ALL, FLOATS, INTS, Given, Indices, Op


def contiguous(shape):
    return Layout(shape, tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))), 0)


def transposed(shape):
    return Layout(shape, contiguous(shape[::-1]).strides[::-1], 0)


def offset(shape):
    return contiguous(shape)._replace(offset=3)


def stepped(shape):
    roomy = contiguous(tuple(2 * size + 1 for size in shape))
    return Layout(shape, tuple(2 * stride for stride in roomy.strides), 1)


def repeated_rows(shape):
    return Layout(shape, (0, *contiguous(shape).strides[1:])[: len(shape)], 0)


def repeated_columns(shape):
    return Layout(shape, (*contiguous(shape[:-1]).strides, 0)[: len(shape)], 0)


def repeats_elements(layout):
    return any(size > 1 and stride == 0 for size, stride in zip(*layout[:2]) if all(layout.shape))


class Setting(NamedTuple):
    """A shape, the layouts that the operands take in turn, and the values that fill them."""

    name: str
    shape: tuple[int, ...]
    layouts: tuple = (contiguous,)
    values: str = "ordinary"


SMALL = [
    Setting("contiguous", (2, 3, 4)),
    Setting("transposed", (3, 2, 4), (transposed,)),
    Setting("offset", (3, 5), (offset,)),
    Setting("stepped", (3, 2, 3), (stepped,)),
    Setting("broadcast", (3, 4), (repeated_rows, repeated_columns)),
    Setting("mixed layouts", (4, 3), (transposed, stepped, repeated_rows)),
    Setting("vector", (7,), (stepped, contiguous)),
    Setting("one element", (1, 1), (offset,)),
    Setting("rank 0", (), (offset,)),
    Setting("no rows", (2, 0, 3)),
    Setting("no columns", (3, 0)),
]
ONE_BLOCK = Setting("1024 elements", (4, 16, 16))
AROUND_A_BLOCK = [
    Setting("1023 elements", (3, 11, 31)),
    ONE_BLOCK,
    Setting("1025 elements", (5, 5, 41), (contiguous, transposed)),
]
# The CPU works in blocks on more than two blocks' worth of elements.
AROUND_CPU_BLOCKING = [
    Setting("two CPU blocks", (2, 16, CPU_BLOCK // 16)),
    Setting("over two CPU blocks", (2, 17, CPU_BLOCK // 16 + 1), (transposed, offset)),
]
SPRINKLED = Setting("some special values", (6, 3, 4), values="sprinkled")
PAIRS = Setting("every pair of special values", (24, 24), values="pairs")
SETTINGS = [*SMALL, *AROUND_A_BLOCK, SPRINKLED, PAIRS, *AROUND_CPU_BLOCKING]


def special_values(dtype):
    """Those that are special in any order of summation come first."""
    if dtype is gt.bool:
        return [False, True]
    if dtype in INTS:
        least, most = dtype._int_range[0], dtype._int_range[-1]
        wanted = [
            least,
            most,
            0,
            -1,
            least + 1,
            most - 1,
            1,
            2,
            -2,
            3,
            7,
            -7,
            63,
            64,
            most // 2 + 1,
        ]
        return [value for value in [*wanted, 2**24 + 1, 2**53 + 1] if least <= value <= most]
    limits = ml_dtypes.finfo(dtype._numpy)
    edges = [float(limits.max), float(limits.smallest_normal), 5 * float(limits.smallest_subnormal)]
    sizes = [np.inf, 0.0, *edges, 0.5, 1.0, 2.5, 3.0, 200.0, 2.0 ** min(31, limits.maxexp - 1)]
    return [np.nan, *(sign * size for size in sizes for sign in (1, -1)), 1.5]


def _draw_values(operand, shape, dtype, values, place):
    rng = np.random.default_rng([place, *shape])
    if dtype is gt.bool:
        drawn = np.asarray(rng.random(shape) < 0.6)
    elif dtype in INTS:
        least = max(operand.ints[0], dtype._int_range[0])
        drawn = rng.integers(least, min(operand.ints[1], dtype._int_range[-1]) + 1, shape)
    else:
        drawn = rng.uniform(*operand.floats, shape)
    drawn = np.array(drawn, dtype._numpy)
    special = np.array(special_values(dtype), dtype._numpy)
    if values == "sprinkled":
        drawn = np.where(rng.random(shape) < 0.15, rng.choice(special[:5], shape), drawn)
    elif values == "pairs":
        position = np.arange(drawn.size).reshape(shape)
        drawn = special[
            (position // PAIRS.shape[1] if place % 2 else position) % PAIRS.shape[1] % len(special)
        ]
    if operand.is_divisor and dtype in INTS:
        drawn = np.where(drawn == 0, 1, drawn)
    return drawn


def _draw_indices(operand, case_shape, case_dtype):
    dtypes = [dtype for dtype in INTS if dtype is not gt.u8]  # which could be meant as a mask
    dtype = dtypes[(ALL.index(case_dtype) + len(case_shape)) % len(dtypes)]
    size, limits = case_shape[operand.dim], dtype._int_range
    least, end = max(-size, limits.start), min(size, limits.stop)
    rng = np.random.default_rng(case_shape)
    return rng.integers(least, end or 1, operand.shape(case_shape)).astype(dtype._numpy)


class Stored(NamedTuple):
    """A tensor operand on the host: all of its memory, and where in that its elements lie."""

    memory: np.ndarray
    layout: Layout

    @classmethod
    def of(cls, values, arrange):
        layout = arrange(np.shape(values))
        reach = sum(max(size - 1, 0) * stride for size, stride in zip(*layout[:2]))
        stored = cls(np.full(layout.offset + reach + 3, 77).astype(values.dtype), layout)
        stored.elements()[...] = values
        return stored

    def elements(self, memory=None):
        memory = self.memory if memory is None else memory
        shape, strides, start = self.layout
        return as_strided(memory[start:], shape, [stride * memory.itemsize for stride in strides])

    def exact(self):
        """As references take it: float64, Python ints or bools."""
        kind = self.memory.dtype.kind
        return self.elements().astype({"b": bool, "i": object, "u": object}.get(kind, np.float64))

    def tensor(self):
        return alias(gt.tensor(self.memory), self.layout)

    def meta_tensor(self):
        return alias(gt.phantom(self.memory.shape, dtype=self.memory.dtype), self.layout)

    @property
    def is_float(self):
        return self.memory.dtype.kind not in "iub"


@lru_cache(maxsize=512)
def _operand(operand, place, dtype, setting):
    if isinstance(operand, Given):
        return operand.of(setting.shape, dtype)
    if isinstance(operand, Indices):
        values = _draw_indices(operand, setting.shape, dtype)
    else:
        shape = operand.shape(setting.shape)
        values = _draw_values(operand, shape, operand.dtype(dtype), setting.values, place)
    return Stored.of(values, setting.layouts[place % len(setting.layouts)])


def converted(operands, convert):
    """The operands, with `convert` applied to those that are tensors."""
    return [convert(value) if isinstance(value, Stored) else value for value in operands]


class Case(NamedTuple):
    op: Op
    dtype: gt.DType
    setting: Setting

    def __str__(self):
        return f"{self.op} in {self.dtype}, {self.setting.name} {self.setting.shape}"

    def operands(self):
        return [
            _operand(operand, place, self.dtype, self.setting)
            for place, operand in enumerate(self.op.operands)
        ]

    @contextmanager
    def named(self):
        try:
            yield
        except Exception as error:
            error.add_note(f"Case: {self}")
            raise


def all_cases(op, settings=SETTINGS, dtypes=ALL):
    return [
        Case(op, dtype, setting)
        for setting in settings
        for dtype in op.dtypes
        if dtype in dtypes and _suits(op, dtype, setting)
    ]


def _suits(op, dtype, setting):
    if setting is PAIRS and op.accumulates and dtype in FLOATS:
        return False  # whether a partial result overflows depends on the order
    if setting in AROUND_CPU_BLOCKING and op.is_form and not op.in_place:
        return False
    return len(setting.shape) >= op.min_rank


def sampled(cases, count):
    """The same `count` cases of each kind every time, whatever else the table holds."""
    chosen = []
    for kind in gt.Kind:
        of_kind = [case for case in cases if case.dtype.kind is kind]
        if of_kind:
            rng = random.Random(f"{of_kind[0].op} {kind}")
            chosen += rng.sample(of_kind, min(count, len(of_kind)))
    return chosen


def sample_of(op):
    """For devices on which a case costs milliseconds, or a compilation."""
    cases = all_cases(op, SMALL + AROUND_A_BLOCK)
    busy = [case for case in cases if 0 not in case.setting.shape]
    if op.is_form:
        return sampled(busy, 2)
    special = all_cases(op, [PAIRS]) if not op.accumulates else all_cases(op, [SPRINKLED])
    empty = [case for case in cases if 0 in case.setting.shape]
    return sampled(busy, 4) + sampled(special, 4) + sampled(empty, 1)
