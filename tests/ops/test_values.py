"""Each op's results, and what it does to memory, on every dtype and awkward layout."""

import numpy as np
import pytest

import gputensor as gt
from gputensor.core.tensor import alias
from gputensor.ops.op import decomposed
from tests.ops.cases import Stored, all_cases, contiguous, converted, repeats_elements, sample_of
from tests.ops.compare import as_tuple, assert_results, reference_of
from tests.ops.table import OPS, by_name
from tests.ops.table.reductions import FUSED

NAMED = by_name(OPS)


def assert_memory_kept(stored, tensor, but_for_elements=False):
    memory = alias(tensor, contiguous(stored.memory.shape)).numpy()
    if but_for_elements:
        stored.elements(memory)[...] = stored.elements()
    assert memory.tobytes() == stored.memory.tobytes(), "an input's memory has changed"


def assert_sharing(op, operands, arguments, results):
    storages = [value.storage() for value in arguments if isinstance(value, gt.Tensor)]
    shared = [any(r.storage() is s for s in storages) for r in results if isinstance(r, gt.Tensor)]
    if op.in_place:
        assert results[0] is arguments[0]
    elif not op.views:
        assert not any(shared), "a result shares memory with an input"
    else:
        arrays = converted(operands, Stored.elements)
        for shares, view in zip(shared, as_tuple(op.reference(*arrays))):
            assert not view.size or shares == np.may_share_memory(view, arrays[0])


def check(case):
    op, operands = case.op, case.operands()
    arguments = converted(operands, Stored.tensor)
    expected = reference_of(case, operands)
    written = op.in_place and not repeats_elements(operands[0].layout)
    if expected is None or (op.in_place and not written):
        with pytest.raises(gt.ShapeError):
            op.call(*arguments)
    else:
        results = as_tuple(op.call(*arguments))
        assert_results(case, results, expected)
        assert_sharing(op, operands, arguments, results)
    for place, (stored, tensor) in enumerate(zip(operands, arguments)):
        if isinstance(stored, Stored):
            assert_memory_kept(stored, tensor, but_for_elements=written and place == 0)


@pytest.mark.parametrize("name", NAMED)
def test_op_matches_its_reference(name, exhaustive):
    for op in NAMED[name]:
        for case in all_cases(op) if exhaustive else sample_of(op):
            with case.named():
                check(case)


@pytest.mark.parametrize("op", FUSED, ids=str)
def test_decomposition_matches_the_same_reference(op, exhaustive):
    for case in all_cases(op) if exhaustive else sample_of(op):
        with case.named(), decomposed():
            check(case)
