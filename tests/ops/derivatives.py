"""Runs a row of the op table with a graph."""

import gputensor as gt
from tests.ops.compare import as_tuple, reference_of
from tests.ops.table.op import FLOATS, Given, Values


def takes_tensors(op):
    return not all(isinstance(operand, Given) for operand in op.operands)


def differentiable(op):
    """Whether it takes Float tensors and gives one."""
    dtypes = [dtype for dtype in op.dtypes if dtype in FLOATS]
    return (
        op.differentiable
        and bool(dtypes)
        and as_tuple(op.gives(dtypes[0]))[0] in FLOATS
        and any(isinstance(x, Values) and x.dtype(dtypes[0]) in FLOATS for x in op.operands)
    )


def can_run(case):
    return not case.op.may_refuse or reference_of(case, case.operands()) is not None


def joined(tensors):
    return tensors[0] if len(tensors) == 1 else gt.cat([tensor.flatten() for tensor in tensors])


def traced(op, arguments):
    """Makes leaves of the Float arguments, and gives them and the Float results as one tensor."""
    leaves = [x.requires_grad_() for x in arguments if isinstance(x, gt.FloatTensor)]
    if op.in_place:
        arguments = [arguments[0].copy(), *arguments[1:]]
    results = as_tuple(op.call(*arguments))
    return leaves, joined([result for result in results if isinstance(result, gt.FloatTensor)])
