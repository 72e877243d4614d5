"""The computations that backends provide, and what each may assume.

Unless a primitive says otherwise: inputs have any strides, broadcast ones too; outputs are
contiguous and share no memory with inputs; and some output has elements. Half-precision values
are computed in f32 and rounded once. The same inputs give the same bits every time.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from gputensor.core.program import Program, Step


class Primitive:
    """A computation with its fixed settings. It is hashable: backends key their plans on it."""


@dataclass(frozen=True, eq=False)
class Map(Primitive):
    """*inputs -> *outputs, by an elementwise program.

    The outputs have one shape, which the inputs broadcast to. They may have any strides, and one
    may be the very same elements as an input. A `guarded` map writes nothing while an earlier
    op's error is waiting to be raised, which keeps weights good after a bad index.
    """

    program: Program
    guarded: bool = False


@lru_cache(maxsize=8192)
def map_of(
    name: str, steps: tuple[Step, ...], results: tuple[int, ...], guarded: bool = False
) -> Map:
    """Equal programs give the same Map. Maps compare by identity, which is fast."""
    return Map(Program(name, steps, results), guarded)


Reduction = Literal["sum", "mean", "prod", "max", "min", "argmax", "argmin"]


@dataclass(frozen=True)
class Reduce(Primitive):
    """x -> out, which has size 1 at each of the ascending `dims`. Those may be none.

    No reduced dim is empty. `sum` and `prod` of Ints and Bools give i64, wrapping. `sum`, `mean`
    and `prod` of Floats give x's dtype or, for a half, perhaps f32. `max` and `min` take any dtype
    and pass on NaN. `argmax` and `argmin` give, as i64, the row-major number within `dims` of the
    first NaN, else of the first extreme.
    """

    reduction: Reduction
    dims: tuple[int, ...]


@dataclass(frozen=True)
class Cumsum(Primitive):
    """x -> running sums along `dim`: of x's dtype for Floats, i64 for Ints and Bools."""

    dim: int


@dataclass(frozen=True)
class Argsort(Primitive):
    """x -> the i64 indices that sort it along `dim`.

    Equal values keep their order in both directions. NaN is the greatest, and -0.0 equals 0.0.
    """

    dim: int
    descending: bool


@dataclass(frozen=True)
class Matmul(Primitive):
    """a (*batch, m, k), b (*batch, k, n) -> out (*batch, m, n), with k at least 1.

    a and b have one Float or Int dtype, and out has it too or, for a half, perhaps f32. Ints wrap.
    """

    allow_tf32: bool


@dataclass(frozen=True)
class Gather(Primitive):
    """x (*lead, *rest), rows (n,) -> out (n, *rest), where `lead` is x's first `lead_rank` dims.

    `rows` has any Int dtype and counts over the lead dims in row-major order, from the end if
    negative. A row out of range is `bad_index(op, ...)`. out may have any strides. x has elements.
    """

    op: str
    lead_rank: int


@dataclass(frozen=True)
class Scatter(Primitive):
    """rows (n,), source (n, *rest) -> target (*lead, *rest), updated in place; n is at least 1.

    Rows count as in Gather, and one out of range leaves the whole target as it was. The target may
    have any strides. With `accumulate` the source rows are added to it (never for Bool); otherwise
    the last of a repeated row wins. `unique` promises that no row is repeated.
    """

    op: str
    lead_rank: int
    accumulate: bool
    unique: bool = False


class Drawing(Primitive):
    """A primitive whose first input is a generator's state."""


@dataclass(frozen=True)
class Random(Drawing):
    """state (2,), i64: seed and call number -> out. The op advances the call number afterwards.

    Block b is Philox4x64-10 of the counter (b + 1, call, 0, 0) under the key (seed, 0), as from
    `numpy.random.Philox(counter=[0, call, 0, 0], key=seed)`. Blocks form a stream of 64-bit words,
    or for f32 of 32-bit words, the low half first. Element i takes word i:

    - `bits` (i64): the word.
    - `uniform` (f32, f64): its top 24 or 53 bits, scaled into [0, 1).
    - `normal` (f32, f64): elements 2j and 2j + 1 are r cos(2πv) and r sin(2πv), where u and v are
      uniforms 2j and 2j + 1, and r = sqrt(-2 ln(1 - u)).
    """

    distribution: Literal["bits", "uniform", "normal"]
