"""Looking at a tensor, and reading its values into Python. Reading waits for the device."""

from __future__ import annotations

import itertools
from math import prod
from typing import Any, Generic, Self, overload

import numpy as np

from gputensor.core.dtypes import Array, Kind, f64
from gputensor.core.errors import ShapeError, bad_index
from gputensor.core.layout import Layout, Shape, common_shape, is_contiguous
from gputensor.core.tensor import AnyKind, Node, Storage, TensorImpl, alias
from gputensor.ops.checks import (
    as_dim,
    as_int,
    as_scalar,
    check_same_dtype,
    check_same_shape,
    check_tensor,
)
from gputensor.ops.host import to_numpy
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, cast
from gputensor.ops.pointwise.expression import Expr, eq
from gputensor.ops.reductions import truth
from gputensor.tensors.display import show, tensor_html


def only_element(op: str, x: TensorImpl) -> Any:
    if prod(x.shape) != 1:
        fix = "all() or any()" if x.dtype.kind is Kind.BOOL else "item(i), or a reduction"
        raise ShapeError(f"{op}: needs a tensor of one element, not shape {x.shape}; use {fix}")
    return to_numpy(op, x).item()


def _close(a: Expr, b: Expr, rtol: Expr, atol: Expr) -> Expr:
    near = functions.abs_(a - b) <= atol + rtol * functions.abs_(b)
    return eq(a, b) | (near & functions.isfinite(b))


class BroadcastIter:
    """Pairs of Python values from two tensors, broadcast to `output_shape`, in row-major order."""

    def __init__(self, a: TensorImpl, b: TensorImpl, output_shape: Shape) -> None:
        self.output_shape = output_shape
        self._left = prod(output_shape)
        arrays = [np.broadcast_to(to_numpy("broadcast_iter", x), output_shape) for x in (a, b)]
        self._pairs = ((arrays[0].item(i), arrays[1].item(i)) for i in itertools.count())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, Any]:
        if not self._left:
            raise StopIteration
        self._left -= 1
        return next(self._pairs)

    def __len__(self) -> int:
        return self._left


class Reading(TensorImpl, Generic[AnyKind]):
    __slots__ = ()

    @property
    def id(self) -> int:
        """A number that no other tensor in this process has. In-place writes keep it."""
        return self._id

    @property
    def layout(self) -> Layout:
        """The shape, strides and offset within the storage."""
        return self._layout

    @property
    def dims(self) -> Shape:
        """`shape`."""
        return self._layout.shape

    @property
    def rank(self) -> int:
        """The number of dims."""
        return len(self._layout.shape)

    @property
    def ndim(self) -> int:
        """`rank`."""
        return self.rank

    @property
    def requires_grad(self) -> bool:
        """Whether ops on this tensor are recorded. Only Float tensors can require grad."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        if mode:
            check_tensor("requires_grad", self, Kind.FLOAT, "the tensor")

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made this tensor."""
        return self._node is None

    @property
    def op(self) -> Node | None:
        """The node of the recorded op that made this tensor, or None."""
        return self._node

    def storage(self) -> Storage:
        """The memory behind this tensor. Views give the same object."""
        return self._storage

    @overload
    def stride(self) -> Shape: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> Shape | int:
        """The distance in elements between neighbours along each dim, or along one."""
        strides = self._layout.strides
        return strides if dim is None else strides[as_dim("stride", self, dim)]

    @overload
    def size(self) -> Shape: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Shape | int:
        """The shape, or the size of one dim."""
        return self.shape if dim is None else self.shape[as_dim("size", self, dim)]

    def dim(self, dim: int | None = None) -> int:
        """The size of one dim or, with no argument, the rank."""
        return self.rank if dim is None else self.shape[as_dim("dim", self, dim)]

    def element_count(self) -> int:
        """The product of the sizes."""
        return prod(self._layout.shape)

    def numel(self) -> int:
        """`element_count`."""
        return self.element_count()

    def element_size(self) -> int:
        """The bytes in one element."""
        return self._dtype.size_in_bytes

    def is_floating_point(self) -> bool:
        """Whether this is a Float tensor."""
        return self._dtype._is_float

    @property
    def is_cuda(self) -> bool:
        """Whether this tensor is on a GPU."""
        return self.device.type == "cuda"

    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order with no gaps."""
        return is_contiguous(self._layout)

    def _sizes(self, rank: int) -> Shape:
        if self.rank != rank:
            raise ShapeError(f"dims{rank}: needs a tensor of rank {rank}, not shape {self.shape}")
        return self.shape

    def dims0(self) -> tuple[()]:
        """Check that the rank is 0."""
        self._sizes(0)
        return ()

    def dims1(self) -> int:
        """The size of a tensor that must have rank 1."""
        return self._sizes(1)[0]

    def dims2(self) -> tuple[int, int]:
        """The sizes of a tensor that must have rank 2."""
        a, b = self._sizes(2)
        return a, b

    def dims3(self) -> tuple[int, int, int]:
        """The sizes of a tensor that must have rank 3."""
        a, b, c = self._sizes(3)
        return a, b, c

    def dims4(self) -> tuple[int, int, int, int]:
        """The sizes of a tensor that must have rank 4."""
        a, b, c, d = self._sizes(4)
        return a, b, c, d

    def dims5(self) -> tuple[int, int, int, int, int]:
        """The sizes of a tensor that must have rank 5."""
        a, b, c, d, e = self._sizes(5)
        return a, b, c, d, e

    def numpy(self) -> Array:
        """A copy as a NumPy array. bf16 becomes `ml_dtypes.bfloat16`."""
        return to_numpy("numpy", self)

    def tolist(self) -> Any:
        """The values as nested lists, or at rank 0 as one number."""
        return to_numpy("tolist", self).tolist()

    def to_vec(self) -> list[Any]:
        """The values as a flat list, in row-major order."""
        return to_numpy("to_vec", self).reshape(-1).tolist()

    def to_bytes(self) -> bytes:
        """The values in row-major order, little-endian. A Bool is one byte."""
        array = to_numpy("to_bytes", self)
        size = array.itemsize
        return array.view(f"u{size}").astype(f"<u{size}", copy=False).tobytes()

    def to_scalar(self) -> Any:
        """The Python value of a tensor of one element."""
        return only_element("to_scalar", self)

    def item(self, index: int | None = None) -> Any:
        """The Python value of the only element, or of the one at a flat row-major index."""
        if index is None:
            return only_element("item", self)
        index, count = as_int("item", "the index", index), self.numel()
        if not -count <= index < count:
            raise bad_index("item", index, count)
        shape, strides, offset = self._layout
        offset += sum(int(i) * s for i, s in zip(np.unravel_index(index % count, shape), strides))
        return only_element("item", alias(self, Layout((), (), offset)))

    def allclose(self, other: Self, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
        """Whether |x - other| <= atol + rtol · |other| everywhere.

        NaN gives False. The shapes must be equal; `gt.allclose` broadcasts.
        """
        check_same_dtype("allclose", self, other)
        check_same_shape("allclose", self, other, "gt.allclose(a, b) broadcasts")
        limits = [as_scalar("allclose", f64, limit) for limit in (rtol, atol)]
        if self._dtype.kind is Kind.FLOAT:
            agrees = apply(_close, self, other, *limits)
        elif any(limits):
            agrees = apply(_close, cast(self, f64), cast(other, f64), *limits)
        else:  # f64 cannot tell all large Ints apart
            agrees = apply(eq, self, other)
        return bool(only_element("allclose", truth("all", agrees, None, False)))

    def equal(self, other: Self) -> bool:
        """Whether the shapes and all the elements are equal."""
        check_same_dtype("equal", self, other)
        return self.shape == other.shape and self.allclose(other, 0, 0)

    def broadcast_iter(self, other: AnyKind) -> BroadcastIter | None:
        """Pairs of both tensors' values as they broadcast; or None if their shapes clash."""
        check_tensor("broadcast_iter", other)
        shape = common_shape(self.shape, other.shape)
        return None if shape is None else BroadcastIter(self, other, shape)

    def __len__(self) -> int:
        if not self.shape:
            raise NoLengthError("a tensor of rank 0 has no length and no items; use item()")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(only_element("bool", self))

    def __int__(self) -> int:
        return int(only_element("int", self))

    def __float__(self) -> float:
        return float(only_element("float", self))

    def __format__(self, spec: str) -> str:
        is_number = spec or not (self.shape or self.is_meta)
        return format(only_element("format", self), spec) if is_number else repr(self)

    def __repr__(self) -> str:
        return show(self)

    def _repr_html_(self) -> str | None:
        return tensor_html(self)


class NoLengthError(ShapeError, TypeError):
    """A TypeError too, which is how Python code tells that an object is not sized."""
