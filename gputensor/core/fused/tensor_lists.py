"""Primitives over many tensors at once, which spare a GPU one launch for each tensor."""

from dataclasses import dataclass

from gputensor.core.primitives import Map, Primitive


@dataclass(frozen=True)
class MapEach(Primitive):
    """`map`, once for each of `rows` sets of tensors. It has no Check and no Position.

    Inputs and outputs come column by column: each row's first tensor, then each row's second, and
    so on. The last `shared` inputs have rank 0 and serve every row. A column has one dtype. A
    row's tensors have one shape, which is not empty, but for inputs of rank 0. They may have any
    strides. The first `in_place` output columns are the first input columns; no other memory that
    is written is shared.
    """

    map: Map
    rows: int
    shared: int
    in_place: int


@dataclass(frozen=True)
class GlobalNorm(Primitive):
    """*tensors -> their 2-norm as one vector: rank 0, computed in its dtype, f32 or f64.

    The tensors are contiguous Floats of any dtypes, and none is empty.
    """
