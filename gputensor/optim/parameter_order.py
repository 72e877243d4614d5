"""Finds out if saved state, which is matched by position, has come to the wrong parameters.

Tensors have no names. So the state holds a sample of each parameter's values. The order in which
they were made is weaker evidence, since a layer may have been replaced. It counts only where the
values cannot decide: between equal samples, and if the first step finds other weights.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gputensor.core.device import usable_device
from gputensor.core.dispatch import upload
from gputensor.core.dtypes import f32, i64
from gputensor.core.errors import FormatError
from gputensor.core.tensor import TensorImpl
from gputensor.ops.host import to_numpy
from gputensor.ops.pointwise.elementwise import apply
from gputensor.ops.pointwise.expression import Expr, checked, eq, ne, position
from gputensor.ops.reductions import reduce, sort
from gputensor.ops.tensor_lists import SAMPLED, sampled
from gputensor.optim.checks import LOAD, Expected

SAMPLES, ORDER = "samples", "order"


def marks(parameters: Sequence[TensorImpl]) -> dict[str, Any]:
    """The entries of a state dict by which these parameters are known again."""
    order = np.argsort(np.argsort([x._id for x in parameters])).astype(np.int64)
    return {SAMPLES: _sampled(parameters), ORDER: upload(order, usable_device("cpu"))}


def forms_of_marks(count: int) -> dict[str, Expected]:
    return {SAMPLES: ((count, SAMPLED), f32), ORDER: ((count,), i64)}


def check_order(
    parameters: Sequence[TensorImpl], saved: Mapping[str, TensorImpl], has_state: Sequence[bool]
) -> tuple[TensorImpl, ...] | None:
    """If the weights are not the saved ones yet, gives the arguments for `check_values`."""
    shapes = [x.shape for x in parameters]
    if not any(has_state) or len(set(shapes)) == len(shapes):
        return None
    ages = [x._id for x in parameters]
    saved_ages = to_numpy(LOAD, saved[ORDER]).tolist() if ORDER in saved else ages

    def reordered(labels: Sequence[Hashable]) -> Any:
        return np.not_equal(_seniority(labels, ages), _seniority(labels, saved_ages))

    wrong = reordered(shapes)
    if SAMPLES in saved:
        tables = [to_numpy(LOAD, table) for table in (_sampled(parameters), saved[SAMPLES])]
        ours, theirs = ([(s, row.tobytes()) for s, row in zip(shapes, table)] for table in tables)
        if Counter(ours) != Counter(theirs):
            later = tables[1], np.array(has_state), wrong, reordered(theirs)
            return tuple(upload(each, parameters[0].device) for each in later)
        wrong = reordered(theirs) | [now != then for now, then in zip(ours, theirs)]
    if misplaced := np.flatnonzero(wrong & has_state).tolist():
        raise _misplaced(LOAD, misplaced[0], 0)
    return None


def check_values(parameters: Sequence[TensorImpl], saved: TensorImpl, *flags: TensorImpl) -> None:
    """For weights that were loaded after the state. It runs on the device, so no step waits."""
    now = _sampled(parameters)
    are_the_saved = reduce("min", apply(eq, sort(now, 0, False)[0], sort(saved, 0, False)[0]))
    apply(_in_place, reduce("max", apply(ne, now, saved), 1), are_the_saved, *flags)


def _sampled(parameters: Sequence[TensorImpl]) -> TensorImpl:
    return sampled(parameters, f32, parameters[0].device)


def _seniority(labels: Sequence[Hashable], ages: Sequence[int]) -> list[int]:
    """For each parameter, how many older ones have its label."""
    seen: Counter[Hashable] = Counter()
    older = [0] * len(labels)
    for index in sorted(range(len(labels)), key=ages.__getitem__):
        older[index] = seen[labels[index]]
        seen[labels[index]] += 1
    return older


def _in_place(
    differs: Expr, are_the_saved: Expr, has_state: Expr, among_shape: Expr, among_equals: Expr
) -> Expr:
    """The last two say whether it was made in another order than those others."""
    wrong = (differs & (are_the_saved | among_shape)) | (~differs & among_equals)
    return checked(differs, wrong & has_state, _misplaced, position, position)


def _misplaced(_op: str, index: int, _: int) -> FormatError:
    return FormatError(
        f"{LOAD}: the state of parameter {index} was saved for another parameter of its shape; "
        "make and list the parameters in the order of the saved optimizer, or, if the order is "
        f"right, leave out the keys {SAMPLES!r} and {ORDER!r}"
    )
