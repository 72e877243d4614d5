"""A convolution and its two gradients. Each one's derivatives are the other two.

All three come from one sum over n, k, c, p, q, r and s, in which k and c are of one group:

    features[n, k, p, q] * weight[k, c, r, s] * image[n, c, row(p, r), column(q, s)]

The weight counts c within its group. Terms outside the image are zero, and no size need follow
from the others. All tensors have elements and one Float dtype. An output is dense: row-major, or,
unless it is a weight, channels-last. Ops have no decomposition for these, so all backends
have them.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gputensor.core.primitives import Primitive


class Axis(NamedTuple):
    """Tap r of feature p lies at `p * stride + r * dilation - padding` in the image."""

    stride: int
    dilation: int
    padding: int


class Geometry(NamedTuple):
    axes: tuple[Axis, ...]  # down, and across
    groups: int
    allow_tf32: bool


@dataclass(frozen=True)
class Convolution(Primitive):
    """image, weight, perhaps a bias (k,) -> features."""

    geometry: Geometry


@dataclass(frozen=True)
class TransposedConvolution(Primitive):
    """features, weight, perhaps a bias with a value for each of the image's channels -> image."""

    geometry: Geometry


@dataclass(frozen=True)
class ConvolutionWeightGradient(Primitive):
    """image, features -> weight."""

    geometry: Geometry
