"""Primitives that join an elementwise program or a sum to its neighbour.

Their programs have no Check and no Position, and their maps are not guarded.
"""

from dataclasses import dataclass

from gputensor.core.primitives import Map, Matmul, Primitive, Reduce


@dataclass(frozen=True)
class MatmulThenMap(Primitive):
    """a, b, *extras; the map's scalars -> the map's outputs.

    a and b are Floats, as in `Matmul`. The map's input 0 is their product, unrounded, with all its
    matrices stacked into one of shape (rows, n); its other inputs are the extras. Extras and
    outputs have that shape and any strides. An output may be the very same elements as an extra.
    """

    matmul: Matmul
    map: Map


@dataclass(frozen=True)
class MapThenReduce(Primitive):
    """*inputs; the map's scalars -> `reduce` of the map's one result, which is never stored.

    There is at least one input, and all have the shape that is reduced, with any strides. The
    reduction is `sum`, `mean`, `max` or `min`, and the result's step gives the dtype reduced.
    """

    map: Map
    reduce: Reduce


@dataclass(frozen=True)
class MatmulWithRowSums(Primitive):
    """a (m, k), b (k, n) -> their product, and the sums of a's rows (m,), as from `Reduce`.

    a and b are Floats. A linear layer's weight and bias gradients are this, and read the
    layer's gradient only once.
    """

    matmul: Matmul
