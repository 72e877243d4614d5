"""One formula over many tensors, in a few launches however many they are."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType, Scalar
from gputensor.core.fused.tensor_lists import MapEach
from gputensor.core.graph import tracked
from gputensor.core.record import Record
from gputensor.ops.checks import R, result_of
from gputensor.ops.elementwise import apply, separate
from gputensor.ops.expression import Formula, name_of
from gputensor.ops.fusion import has_fast_form
from gputensor.ops.lowering import lower

Row: TypeAlias = Sequence[Record]


def store_each(
    formula: Formula,
    rows: Sequence[Row],
    *shared: Record | Scalar,
    working: AnyDType,
    updated: int = 0,
    written: int = 0,
    guarded: bool = False,
) -> None:
    """Run `formula(*inputs, *shared)` for each row, unseen by the graph.

    A row's last `written` tensors are not inputs. The results go to its first `updated` tensors,
    then to those. The caller has checked what `MapEach` assumes, and that all are on one device
    and have values; but rows may be empty, and may differ in their dtypes.
    """
    tensors, scalars, shared_signature = separate(shared)
    alike: dict[tuple[AnyDType, ...], list[Row]] = {}
    for row in rows:
        if 0 not in row[0]._layout.shape:
            alike.setdefault(tuple([tensor._dtype for tensor in row]), []).append(row)
    for dtypes, batch in alike.items():
        read = len(dtypes) - written
        signature, results = dtypes[:read] + shared_signature, dtypes[:updated] + dtypes[read:]
        each = lower(formula, signature, working, results, guarded).primitive
        columns = list(zip(*batch))
        outputs = [tensor for column in columns[:updated] + columns[read:] for tensor in column]
        for output in outputs:
            output._storage._version += 1
        primitive = MapEach(each, len(batch), len(tensors), updated)
        if has_fast_form(primitive, outputs[0]):
            inputs = [tensor for column in columns[:read] for tensor in column]
            dispatch(primitive, inputs + tensors, outputs, scalars)
        else:
            for row in batch:
                dispatch(each, (*row[:read], *tensors), (*row[:updated], *row[read:]), scalars)


def apply_each(
    formula: Formula, rows: Sequence[Sequence[R]], *shared: R | Scalar, dtypes: Sequence[AnyDType]
) -> list[R]:
    """`formula(*row, *shared)` for each row of tensors of one shape, computed in its dtype."""
    common = separate(shared)[0]
    every: list[Record] = [*common, *(tensor for row in rows for tensor in row)]
    if tracked(*every) or any(tensor._storage._array is None for tensor in every):
        return [apply(formula, *row, *shared, working=dtype) for row, dtype in zip(rows, dtypes)]
    name = name_of(formula)
    results: list[Any] = []
    by_working: dict[AnyDType, list[Row]] = {}
    for row, dtype in zip(rows, dtypes):
        results.append(result_of(name, row[0]._layout.shape, dtype, *row, *common))
        by_working.setdefault(dtype._compute, []).append((*row, results[-1]))
    for working, batch in by_working.items():
        store_each(formula, batch, *shared, working=working, written=1)
    return results
