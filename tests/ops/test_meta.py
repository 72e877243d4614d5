"""On meta tensors each op gives the shapes and dtypes that it gives on real ones."""

import pytest

import gputensor as gt
from gputensor.core.dispatch import observing
from tests.ops.cases import SMALL, Stored, all_cases, converted, sampled
from tests.ops.compare import as_tuple
from tests.ops.derivatives import can_run, differentiable, takes_tensors, traced
from tests.ops.table import OPS, by_name
from tests.ops.table.op import FLOATS

NAMED = by_name(filter(takes_tensors, OPS))


def outputs_of(case, arguments):
    """The results, then the gradients."""
    op = case.op
    if op.in_place:
        arguments[0] = arguments[0].contiguous()
    outputs = list(as_tuple(op.call(*arguments)))
    if differentiable(op) and case.dtype in FLOATS:
        leaves, result = traced(op, arguments)
        grads = result.backward()
        outputs += [grads[leaf] for leaf in leaves]
    return outputs


def described(tensors):
    return [(type(tensor), tensor.shape, tensor.dtype) for tensor in tensors]


def no_work(primitive, *_):
    raise AssertionError(f"{primitive} ran")


def check(case):
    operands = case.operands()
    phantoms = converted(operands, Stored.meta_tensor)
    if case.op.reads_values:
        with pytest.raises(gt.MetaTensorError):
            case.op.call(*phantoms)
        return
    with observing(no_work):
        outputs = outputs_of(case, phantoms)
    assert all(output.is_meta for output in outputs)
    assert described(outputs) == described(outputs_of(case, converted(operands, Stored.tensor)))


@pytest.mark.parametrize("name", NAMED)
def test_meta_inputs(name, request):
    for op in NAMED[name]:
        cases = [case for case in all_cases(op, SMALL) if can_run(case)]
        cases = [case for case in cases if all(case.setting.shape) or not op.reads_values]
        for case in cases if request.config.getoption("--full") else sampled(cases, 4):
            with case.named():
                check(case)


def test_one_meta_input_among_real_ones_makes_the_result_meta():
    for op in OPS:
        case = all_cases(op, SMALL)[0]
        operands = case.operands()
        places = [place for place, value in enumerate(operands) if isinstance(value, Stored)]
        for place in places if len(places) > 1 and not op.in_place else ():
            arguments = converted(operands, Stored.tensor)
            arguments[place] = operands[place].meta_tensor()
            with case.named():
                assert all(result.is_meta for result in as_tuple(op.call(*arguments)))
