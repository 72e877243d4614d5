"""Matrix products and Einstein summation."""

import re
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, Literal, NamedTuple

from gputensor.core.dtypes import AnyDType, Kind, f32
from gputensor.core.errors import ArgumentError, DTypeError, KindError, ShapeError
from gputensor.core.grad_mode import uncast
from gputensor.core.layout import Layout, Shape, TensorSpec, broadcast, common_shape, spec_of
from gputensor.core.primitives import Matmul
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, broadcast_shapes, check_same_dtype, check_tensor
from gputensor.ops.indexing import views
from gputensor.ops.indexing.views import reshape, squeeze, transpose, unsqueeze
from gputensor.ops.op import Op, Operands
from gputensor.ops.pointwise.elementwise import cast, copy, filled, upcast
from gputensor.ops.precision import lowered
from gputensor.ops.reductions import reduce

_EXACT, _TF32 = Matmul(allow_tf32=False), Matmul(allow_tf32=True)
_for_f32 = _EXACT


def set_matmul_precision(precision: Literal["f32", "tf32"]) -> None:
    """Let a GPU multiply f32 matrices on tensor cores, with 10-bit mantissas, or forbid it.

    The default is `"f32"`. The CPU always uses f32.
    """
    global _for_f32
    if precision not in ("f32", "tf32"):
        raise DTypeError(f"set_matmul_precision: use 'f32' or 'tf32', not {precision!r}")
    _for_f32 = _TF32 if precision == "tf32" else _EXACT


def tf32_allowed() -> bool:
    return _for_f32.allow_tf32


def matmul_for(dtype: AnyDType) -> Matmul:
    return _for_f32 if dtype is f32 else _EXACT


def matmul(a: R, b: R) -> R:
    if not (isinstance(a, TensorImpl) and isinstance(b, TensorImpl)):
        check_tensor("matmul", a)
        check_tensor("matmul", b, what="the other operand")
    left, right = a._layout.shape, b._layout.shape
    if len(left) == len(right) > 1:  # `product`, written out for speed
        out: R = bind(_PRODUCTS[a._dtype is f32 and _for_f32.allow_tf32][False], a, b)
        return out
    _check_operands(a._dtype, left, right)
    if len(right) == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if len(right) == 2 and len(left) != 2:  # one tall product, and one sum in b's gradient
        rows = reshape(a, (prod(left[:-1]), left[-1]))
        return reshape(product(rows, b), (*left[:-1], right[1]))
    if len(left) == 1:
        return squeeze(product(unsqueeze(a, 0), b), -2)
    return product(a, b)


@lru_cache(maxsize=4096)
def _check_operands(dtype: AnyDType, left: Shape, right: Shape) -> None:
    if dtype.kind is Kind.BOOL:
        raise KindError("matmul: Bools do not multiply; convert them with cast_int()")
    if not left or not right:
        raise ShapeError(f"matmul: shapes {left} and {right} need a dim each; for scalars use *")
    inner = right[-2] if len(right) > 1 else right[0]
    if left[-1] != inner:
        raise ShapeError(
            f"matmul: shapes {left} and {right} do not meet: "
            f"the first has {left[-1]} columns and the second {inner} rows"
        )
    if common_shape(left[:-2], right[:-2]) is None:
        raise ShapeError(f"matmul: the batch dims of shapes {left} and {right} do not broadcast")


class Product(Op):
    """Of stacks of matrices of one dtype. `wide` leaves the product of halves in f32."""

    name = "matmul"
    allow_tf32: bool
    wide: bool

    def infer(self, a: TensorImpl, b: TensorImpl) -> TensorSpec:
        check_same_dtype(self.name, a, b)
        _check_operands(a._dtype, a.shape, b.shape)
        batch = broadcast_shapes(self.name, a.shape[:-2], b.shape[:-2])
        dtype = a._dtype._compute if self.wide else a._dtype
        return spec_of((*batch, a.shape[-2], b.shape[-1]), dtype)

    def primitive(self, a: TensorImpl, b: TensorImpl) -> Matmul | None:
        return Matmul(self.allow_tf32) if a.shape[-1] else None

    def operands(self, out: TensorImpl, a: TensorImpl, b: TensorImpl) -> Operands:
        batch = out.shape[:-2]
        inputs = [
            x if x.shape[:-2] == batch else alias(x, broadcast(x._layout, batch + x.shape[-2:]))
            for x in (a, b)
        ]
        return inputs, (out,), ()

    def forward(self, a: TensorImpl, b: TensorImpl) -> TensorImpl:
        out: TensorImpl = self.allocate(self.infer(a, b), (a, b))
        return filled(out, 0)

    def save(self, out: TensorImpl, a: TensorImpl, b: TensorImpl) -> Sequence[Any]:
        ways = [(_is_transposed(x._layout), x.shape[:-2] != out.shape[:-2]) for x in (a, b)]
        return a if b._requires_grad else None, b if a._requires_grad else None, a._dtype, *ways

    def vjp(
        self,
        grad: TensorImpl,
        needed: Sequence[bool],
        a: TensorImpl,
        b: TensorImpl,
        dtype: AnyDType,
        *ways: Any,
    ) -> Sequence[TensorImpl | None]:
        grad = cast(grad, dtype)
        return (
            _gradient(grad, transpose(b), *ways[0]) if needed[0] else None,
            _gradient(transpose(a), grad, *ways[1]) if needed[1] else None,
        )


_PRODUCTS = [[Product(tf32, wide) for wide in (False, True)] for tf32 in (False, True)]


def product(a: R, b: R, wide: bool = False) -> R:
    out: R = bind(_PRODUCTS[a._dtype is f32 and _for_f32.allow_tf32][wide], a, b)
    return out


def _is_transposed(x: Layout) -> bool:
    return x.strides[-2] == 1 and x.strides[-1] != 1


def _gradient(left: R, right: R, transposed: bool, summed: bool) -> R:
    """Laid out as its input is, so that the gradient of w in `x @ w.T` needs no copy."""
    if transposed:
        return transpose(product(transpose(right), transpose(left), wide=summed))
    return product(left, right, wide=summed)


# Einstein summation, composed from views, sums and matrix products.

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    tensor: TensorImpl
    labels: list[str]  # letters, and for dims under `...` their distance from its end


def einsum(spec: str, tensors: Sequence[R]) -> R:
    if not isinstance(spec, str) or not tensors:
        raise KindError("einsum: needs a spec such as 'ij,jk->ik', and then its tensors")
    return _einsum(spec, [lowered(x) for x in tensors])


@uncast
def _einsum(spec: str, tensors: Sequence[R]) -> R:
    check_tensor("einsum", tensors[0])
    for tensor in tensors:
        check_same_dtype("einsum", tensors[0], tensor)
    if tensors[0].dtype.kind is Kind.BOOL:
        raise KindError("einsum: Bools do not multiply; convert them with cast_int()")
    operands, output = _parse(spec, tensors)
    sizes = _sizes(spec, operands)
    result, *rest = (_diagonals(operand, sizes) for operand in operands)
    while rest:
        other = rest.pop(0)
        wanted = {*output, *(label for operand in rest for label in operand.labels)}
        result = _contract(result, other, wanted, sizes, wide=bool(rest))
    result = _summed(result, set(output))
    arranged = views.permute(result.tensor, [result.labels.index(label) for label in output])
    out: R = cast(arranged, tensors[0].dtype)
    return copy(out) if out._storage is tensors[0]._storage else out


def _parse(spec: str, tensors: Sequence[TensorImpl]) -> tuple[list[_Labelled], list[str]]:
    inputs, arrow, written = spec.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(tensors):
        raise ArgumentError(f"einsum: {spec!r} has {len(terms)} terms for {len(tensors)} tensors")
    operands = []
    for term, tensor in zip(terms, tensors):
        labels = _labels(spec, term, len(tensor.shape) - len(term.replace("...", "")))
        if len(labels) != len(tensor.shape):
            raise ShapeError(f"einsum: {term!r} does not name each dim of shape {tensor.shape}")
        operands.append(_Labelled(tensor, labels))
    used = [label for operand in operands for label in operand.labels]
    if not arrow:
        written = "..." + "".join(sorted(c for c in used if c.isalpha() and used.count(c) == 1))
    output = _labels(spec, written, len({label for label in used if label.isdigit()}))
    if len(set(output)) != len(output) or not set(output) <= set(used):
        raise ArgumentError(
            f"einsum: each output letter of {spec!r} must be an input's, and be new"
        )
    return operands, output


def _labels(spec: str, term: str, unnamed: int) -> list[str]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ArgumentError(f"einsum: {term!r} in {spec!r} must be letters, with at most one '...'")
    before, dots, after = match.groups()
    return [*before, *(map(str, range(unnamed, 0, -1)) if dots else ()), *after]


def _sizes(spec: str, operands: Sequence[_Labelled]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for tensor, labels in operands:
        own: dict[str, int] = {}
        for label, size in zip(labels, tensor.shape):
            known = sizes.get(label, 1)
            if own.setdefault(label, size) != size or (size != known and 1 not in (size, known)):
                shapes = ", ".join(str(operand.tensor.shape) for operand in operands)
                name = repr(label if label.isalpha() else "...")
                raise ShapeError(f"einsum: shapes {shapes} disagree on {name} in {spec!r}")
            sizes[label] = known if size == 1 else size
    return sizes


def _diagonals(operand: _Labelled, sizes: dict[str, int]) -> _Labelled:
    """One dim for each label, at its full size."""
    tensor, labels = operand
    distinct = list(dict.fromkeys(labels))

    def choose(layout: Layout) -> Layout:
        shape = tuple(layout.shape[labels.index(label)] for label in distinct)
        pairs = list(zip(labels, layout.strides))
        strides = tuple(sum(s for other, s in pairs if other == label) for label in distinct)
        return Layout(shape, strides, layout.offset)

    if distinct != labels:
        tensor = views.select("einsum", tensor, choose)
    return _Labelled(views.broadcast_as(tensor, [sizes[label] for label in distinct]), distinct)


def _summed(operand: _Labelled, wanted: set[str]) -> _Labelled:
    tensor, labels = operand
    dims = [dim for dim, label in enumerate(labels) if label not in wanted]
    if dims:
        tensor = cast(reduce("sum", tensor, dims, wide=True), tensor.dtype._compute)
    return _Labelled(tensor, [label for label in labels if label in wanted])


def _contract(
    a: _Labelled, b: _Labelled, wanted: set[str], sizes: dict[str, int], wide: bool
) -> _Labelled:
    """Partial results of halves stay in f32, so that the whole is rounded once."""
    a, b = _summed(a, wanted | set(b.labels)), _summed(b, wanted | set(a.labels))
    if a.tensor.dtype is not b.tensor.dtype:
        a, b = (x._replace(tensor=upcast(x.tensor)) for x in (a, b))
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in wanted]
    inner = [label for label in shared if label not in wanted]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))

    def matrices(x: _Labelled, first: list[str], second: list[str]) -> TensorImpl:
        order = [x.labels.index(label) for label in batch + first + second]
        groups = [*([label] for label in batch), first, second]
        shape = [prod(sizes[label] for label in group) for group in groups]
        return views.reshape(views.permute(x.tensor, order), shape)

    labels = batch + rows + columns
    stacked = product(matrices(a, rows, inner), matrices(b, inner, columns), wide)
    return _Labelled(views.reshape(stacked, [sizes[label] for label in labels]), labels)
