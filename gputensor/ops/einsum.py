"""Einstein summation, composed from views, sums and matrix products."""

import re
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from gputensor.core.dtypes import Kind
from gputensor.core.errors import ArgumentError, KindError, ShapeError
from gputensor.core.layout import Layout
from gputensor.core.tensor import TensorImpl
from gputensor.ops.checks import R, check_same_dtype, check_tensor
from gputensor.ops.indexing import views
from gputensor.ops.matmul import product
from gputensor.ops.pointwise.elementwise import cast, copy, upcast
from gputensor.ops.reductions import reduce

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    tensor: TensorImpl
    labels: list[str]  # letters, and for dims under `...` their distance from its end


def einsum(spec: str, tensors: Sequence[R]) -> R:
    if not isinstance(spec, str) or not tensors:
        raise KindError("einsum: needs a spec such as 'ij,jk->ik', and then its tensors")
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
