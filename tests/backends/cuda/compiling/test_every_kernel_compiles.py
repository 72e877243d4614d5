"""Each hand-written kernel meets the compiler, on its wide, split and strided paths too.

CI runs these tests on every supported version of Triton.
"""

import ast
import re
from pathlib import Path

import pytest

import gputensor as gt
from benchmarks.kernel_paths import PATHS
from benchmarks.production import launches_of
from gputensor import triton_kernels
from gputensor.backends.cuda import codegen
from gputensor.backends.cuda.compiling.compiler import compile_launch
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.ops.indexing.writes import store
from tests.compile_check import check_compiles, collecting_launches


def launched_by(work):
    return launches_of(lambda: work, "h100")


def written_by_hand(work):
    return [each for each in launched_by(work) if each.kernel.__module__ != codegen.__name__]


@pytest.mark.parametrize("work", PATHS.values(), ids=PATHS)
def test_path_compiles(work):
    launches = written_by_hand(work) or launched_by(work)  # some paths have only generated ones
    assert launches
    check_compiles(launches, "h100")


def kernels_in(folder):
    """A kernel is a Triton function that returns nothing, and that no other calls."""
    sources = {file.stem: file.read_text("utf-8") for file in folder.glob("*.py")}
    called, kernels = set(), set()
    for source in sources.values():
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.FunctionDef(name, decorator_list=[_], returns=ast.Constant(None)):
                    kernels.add(name)
                case ast.Call(ast.Name(name)):
                    called.add(name)
                case ast.Call(ast.Attribute(ast.Name(module), name)) if module in sources:
                    called.add(name)  # which `tl.reduce` is not
    generated = rf"\b(?:{'|'.join(sources)})\.(\w+)\("
    return kernels - called - set(re.findall(generated, Path(codegen.__file__).read_text("utf-8")))


def test_the_paths_reach_every_kernel():
    kernels = kernels_in(Path(triton_kernels.__file__).parent)
    launched = {each.kernel.__name__ for work in PATHS.values() for each in written_by_hand(work)}
    assert kernels == launched


def test_a_transposing_copy_is_wide_on_both_sides():
    launches = launched_by(lambda: gt.zeros((3, 256, 256)).transpose(1, 2).contiguous())
    [(_, found)] = check_compiles(launches[-1:], "h100")
    assert (found.widest_load, found.widest_store) == (16, 16)


def ptx_of(formula, dtypes):
    x = gt.ones(4096)
    with collecting_launches("h100") as launches:
        store("formula", formula, [x.cast(dtype) for dtype in dtypes], x, 0.5, working=gt.f32)
    return compile_launch(launches[-1], KNOWN_GPUS["h100"]).ptx


def test_an_elementwise_product_is_rounded_before_it_is_added():
    ptx = ptx_of(lambda x, number: x * number + x, [gt.f32])
    assert re.search(r"\bmul\.rn\.f32", ptx) and not re.search(r"\bfma\.", ptx)


def test_every_thread_loads_an_input_before_any_overwrites_it():
    """Beside a half, a thread loads eight f32 that lie together, and stores two runs of four."""
    ptx = ptx_of(lambda x, number: (x, number), [gt.bf16, gt.f32])
    assert re.search(r"\bbar(rier)?\.", ptx[ptx.rindex("ld.global") : ptx.index("st.global")])
