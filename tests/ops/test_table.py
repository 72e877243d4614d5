"""The op table has every public op, and its sample leaves nothing out."""

import inspect
import math
import re
from collections import Counter
from pathlib import Path

import gputensor as gt
from gputensor.backends.cuda.planners.elementwise import BLOCK
from tests.ops.cases import AROUND_A_BLOCK, PAIRS, SMALL, SPRINKLED, sample_of
from tests.ops.table import OPS
from tests.ops.table.op import ALL
from tests.tensors.test_math import COMPOSED

CLASSES = (gt.FloatTensor, gt.IntTensor, gt.BoolTensor)
# `python -m benchmarks.op_survey --save` writes this list, and test_op_survey.py holds it.
SURVEYED = Path(__file__).with_name("surveyed.txt").read_text().split()

# Public names that neither compute on the device nor make a view. They have tests of their own.
NOT_OPS = {
    "describe a tensor": """id dtype device layout shape dims rank ndim is_meta stride dim size
        element_count numel is_contiguous storage __len__ __hash__ element_size is_cuda
        is_floating_point gt.is_tensor""",
    "read it on the host": """to_vec tolist to_scalar item to_bytes numpy allclose broadcast_iter
        __array__ __bool__ __float__ __int__ __index__ __repr__ __format__ __reduce__""",
    "move it, or make it from host data": """to_device cpu cuda from_bytes gt.tensor gt.from_slice
        gt.from_bytes gt.phantom gt.save gt.load gt.load_metadata new_tensor gt.as_tensor""",
    "draw random numbers": """rand_like randn_like gt.rand gt.randn gt.randint gt.randperm
        gt.multinomial gt.manual_seed multinomial uniform_ normal_ exponential_ bernoulli bernoulli_
        gt.normal gt.rand_like gt.randn_like gt.randint_like""",
    "work on the graph": """requires_grad requires_grad_ set_requires_grad is_leaf op backward
        backward_into sorted_nodes gt.grad gt.value_and_grad gt.gradcheck gt.checkpoint
        gt.no_grad gt.set_grad_enabled gt.is_grad_enabled gt.compile""",
    "transform a function": """gt.vmap gt.jvp gt.vjp gt.jacrev gt.jacfwd gt.hessian
        gt.functional_call""",
    "make a module": "gt.from_torch",
    "touch no tensor": """gt.default_device gt.set_default_device gt.synchronize gt.memory_stats
        gt.empty_cache gt.dry_run gt.set_matmul_precision gt.set_tuning gt.broadcast_shape
        gt.profile gt.finfo gt.iinfo gt.get_default_dtype""",
    "are composed, and tested in test_spellings.py": "fill_diagonal_",
    "serve a user's kernel": "gt.launch gt.custom_op gt.empty gt.empty_like new_empty",
    "share memory": "cupy __dlpack__ __dlpack_device__ gt.asarray gt.from_dlpack gt.from_numpy",
    "only raise, or list names": "__new__ __dir__ __array_namespace__",
}
FAMILIES_OF_NOT_OPS = re.compile(
    r"dims\d|(is|as|into)_(float|int|bool|tensor|b?[fiu]\d+)|gt\.from_vec_\w+"
)


def is_our_method(kind, name):
    """Among the names with underscores: not Python's own, nor those of `typing`."""
    member = getattr(kind, name, None)
    return inspect.isfunction(member) and member.__module__.startswith("gputensor")


def public_names():
    methods = {
        name
        for kind in CLASSES
        for name in dir(kind)
        if not name.startswith("_") or (name.endswith("__") and is_our_method(kind, name))
    }
    functions = {
        f"gt.{name}"
        for name in gt.__all__
        if callable(member := getattr(gt, name)) and not isinstance(member, type)
    }
    return methods | functions


def is_function_form(name):
    """It only calls a method, which has the row."""
    return name.startswith("gt.") and hasattr(getattr(gt, name[3:]), "form_of")


def is_surveyed(name):
    """It is composed of ops in the table, and compared with PyTorch under this name or another."""
    member = getattr(gt, name[3:]) if name.startswith("gt.") else None
    names = {other for other in gt.__all__ if getattr(gt, other) is member} or {name.rstrip("_")}
    return any(surveyed.partition(".")[0] in names for surveyed in SURVEYED)


def test_every_public_op_is_in_the_table():
    listed = {name for names in NOT_OPS.values() for name in names.split()}
    missing = public_names() - {op.name for op in OPS} - listed - COMPOSED
    missing = {name for name in missing if not (is_function_form(name) or is_surveyed(name))}
    assert not {name for name in missing if not FAMILIES_OF_NOT_OPS.fullmatch(name)}


def test_each_method_is_tried_on_every_kind_that_has_it():
    tried = {(op.name, dtype.kind) for op in OPS for dtype in op.dtypes}
    names = {op.name for op in OPS if not op.name.startswith(("gt.", "__"))}
    offered = {
        (name, kind) for kind, members in zip(gt.Kind, map(dir, CLASSES)) for name in members
    }
    refused = {("index_add", gt.Kind.BOOL), ("scatter_add", gt.Kind.BOOL)}
    assert {(name, kind) for name, kind in offered - tried if name in names} == refused


def test_rows_name_public_ops_and_can_be_told_apart():
    assert not {op.name for op in OPS} - public_names()
    assert not [label for label, count in Counter(map(str, OPS)).items() if count > 1]


def test_the_sample_has_each_op_and_each_dtype_in_each_layout():
    samples = [sample_of(op) for op in OPS]
    assert all(samples)
    cases = [case for sample in samples for case in sample]
    pairs = {(case.dtype, case.setting) for case in cases}
    assert not {(d, setting) for d in ALL for setting in SMALL + AROUND_A_BLOCK} - pairs
    assert min(Counter(case.dtype for case in cases).values()) >= 100
    by_setting = Counter(case.setting for case in cases)
    assert min(by_setting[setting] for setting in [*SMALL, *AROUND_A_BLOCK, SPRINKLED, PAIRS]) >= 50


def test_the_sizes_lie_either_side_of_the_elementwise_block():
    sizes = [math.prod(setting.shape) for setting in AROUND_A_BLOCK]
    assert sizes == [BLOCK - 1, BLOCK, BLOCK + 1]
