"""The kernels behind the op table, through the real compiler, which refuses more than the emulator.

With `--full`, every variant is compiled for every known GPU. That takes hours on an empty cache.
"""

import pytest

import gputensor as gt
from gputensor.backends.cuda.compiling.compiler import variant_of
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.core.dispatch import observing
from gputensor.core.primitives import Pointwise
from gputensor.core.program import Apply
from gputensor.ops.indexing.writes import store
from gputensor.ops.pointwise import expression, functions, special
from gputensor.ops.pointwise.elementwise import apply
from tests.compile_check import check_compiles, collecting_launches
from tests.ops.cases import (
    AROUND_A_BLOCK,
    ONE_BLOCK,
    SMALL,
    Stored,
    all_cases,
    converted,
    repeats_elements,
)
from tests.ops.derivatives import can_run, differentiable, traced
from tests.ops.table import OPS, by_name, elementary
from tests.ops.table.op import ALL, FLOATS

NAMED = by_name(OPS)
WITH_OWN_KERNELS = by_name(op for op in OPS if not op.is_form and not op.views)


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("--full")
    if "gpu" in metafunc.fixturenames:
        metafunc.parametrize("gpu", KNOWN_GPUS if full else ["h100"])
    if "rows" in metafunc.fixturenames:
        named = (
            by_name(op for op in OPS if differentiable(op) or not op.views)
            if full
            else WITH_OWN_KERNELS
        )
        metafunc.parametrize("rows", named.values(), ids=named)


def run(case, backward=True):
    arguments = converted(case.operands(), Stored.tensor)
    if backward and differentiable(case.op) and case.dtype in FLOATS:
        traced(case.op, arguments)[1].backward()
    elif case.op.in_place and repeats_elements(arguments[0].layout):
        case.op.call(arguments[0].copy(), *arguments[1:])
    else:
        case.op.call(*arguments)


def launches_of(cases, gpu, backward=True):
    with collecting_launches(gpu) as launches:
        for case in filter(can_run, cases):
            with case.named():
                run(case, backward)
    return launches


def test_op_compiles_forward_and_backward(rows, gpu, request):
    cases = []
    for op in rows:
        if request.config.getoption("--full"):
            cases += all_cases(op, SMALL + AROUND_A_BLOCK)
        else:
            dtypes = [dtype for dtype in (gt.f32, gt.bf16) if dtype in op.dtypes] or op.dtypes[:1]
            cases += all_cases(op, [ONE_BLOCK], dtypes)
    check_compiles(launches_of(cases, gpu), gpu)


FAMILIES = ("add", "sum", "argmax", "cumsum", "argsort", "matmul", "index_select", "index_add")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_dtype_compiles_in_each_family_of_kernels(name, gpu):
    cases = all_cases(NAMED[name][0], [ONE_BLOCK])
    check_compiles(launches_of(cases, gpu, backward=False), gpu)


@pytest.mark.parametrize("name", ["add", "sum", "index_select"])
def test_each_layout_compiles(name, gpu):
    cases = all_cases(NAMED[name][0], SMALL + AROUND_A_BLOCK, [gt.f32])
    check_compiles(launches_of(cases, gpu, backward=False), gpu)


@pytest.fixture(scope="module")
def entries():
    """For each dtype, the elementwise functions that the table applies to it, with their arity."""
    found = {dtype: {} for dtype in ALL}

    def observe(primitive, *_):
        for step in primitive.program.steps if isinstance(primitive, Pointwise) else ():
            if isinstance(step, Apply):
                dtype = primitive.program.dtype_of(step.operands[-1])
                found[dtype][step.function] = len(step.operands)

    with gt.Device("cpu"), observing(observe):
        for rows in (*WITH_OWN_KERNELS.values(), elementary.OPS):
            for op in rows:
                for case in all_cases(op, SMALL[:1]):
                    run(case, backward=False)
        for dtype in FLOATS:
            apply(special.ndtri, gt.ones(2, dtype=dtype))  # which is not a method
    return found


def test_the_table_reaches_every_elementwise_function(entries):
    defined = [*vars(expression).values(), *vars(functions).values(), *vars(special).values()]
    reached = {entry for by_dtype in entries.values() for entry in by_dtype}
    assert not {entry for entry in defined if isinstance(entry, expression.ScalarOp)} - reached


def results_compile(formula, dtypes, dtype, gpu):
    x, outputs = gt.ones(1024, dtype=dtype), [gt.zeros(1024, dtype=each) for each in dtypes]
    with collecting_launches(gpu) as launches:
        store("results", formula, outputs, x, x.copy(), working=dtype)
    check_compiles(launches, gpu)


@pytest.mark.parametrize("dtype", [dtype for dtype in ALL if dtype._compute is dtype], ids=str)
def test_every_elementwise_function_compiles_in(dtype, entries, gpu):
    used = sorted(entries[dtype].items(), key=lambda item: item[0].name)

    def every_function(a, b):
        operands = {1: (a,), 2: (a, b), 3: (expression.eq(a, b), a, b)}
        return tuple(entry(*operands[arity]) for entry, arity in used)

    dtypes = [gt.bool if entry.tests else dtype for entry, _ in used]
    results_compile(every_function, dtypes, dtype, gpu)


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_every_cast_compiles_from(dtype, gpu):
    def every_cast(a, _):
        return (a,) * len(ALL)

    results_compile(every_cast, ALL, dtype, gpu)


@pytest.mark.parametrize("audited", ["a100", "h100"])
@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16], ids=str)
def test_aligned_elementwise_kernels_move_16_bytes_at_a_time_without_spills(dtype, audited):
    x, y, bias = (gt.ones(shape, dtype=dtype) for shape in ((48, 768), (48, 768), 768))
    leaf, column = x.copy().requires_grad_(), gt.ones((48, 1), dtype=dtype)
    other = gt.bf16 if dtype is gt.f32 else gt.f32
    with collecting_launches(audited) as launches:
        results = [x + y, x * 0.5, x + bias, x * column, x.cast(other), x[:, 256:512].exp()]
        results[0] += bias
        leaf.gelu().backward(y)
    for _, found in check_compiles(launches, audited):
        assert (found.widest_load, found.widest_store, found.spill_bytes) == (16, 16, 0), found


@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16, gt.i32], ids=str)
def test_a_new_size_or_scalar_makes_no_new_variant(dtype):
    def variants(rows, columns, number):
        x, bias = gt.ones((rows, columns), dtype=dtype), gt.ones(columns, dtype=dtype)
        with collecting_launches("h100") as launches:
            (x + bias).affine(number, 1).clamp(0, number).pow(number + 4).fill_(number)
            (x < number).pick(x // number, number).tril(number)
            gt.arange(number, number + columns, dtype=dtype)
        return [variant_of(launch) for launch in launches]

    assert variants(3, 64, 1) == variants(50, 768, 7) == variants(2, 4096, 16)
    assert variants(3, 5, 1) == variants(51, 767, 7)
