"""Each hand-written kernel meets the compiler, on its wide, split and strided paths too.

These tests sit among the runtime's because those run on every supported version of Triton.
"""

import re
from pathlib import Path

import pytest

import gputensor as gt
from gputensor import triton_kernels
from gputensor.backends.cuda import codegen
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.runtimes.compiler import compile_launch
from gputensor.nn import functional as F
from gputensor.ops.writes import store
from tests.compile_check import check_compiles, collecting_launches


def leaf(*shape):
    return gt.zeros(shape, requires_grad=True)


def row_ops(x):
    weight, labels = leaf(x.shape[-1]), gt.zeros(x.shape[:-1], dtype=gt.i64)
    x.softmax(-1).backward(x.detach())
    x.rms_norm(weight, 1e-6).backward(x.detach())
    F.layer_norm(x, weight.shape, weight, weight).backward(x.detach())
    F.cross_entropy(x.transpose(1, 2), labels, label_smoothing=0.1).backward()


def across(columns):
    """Memory runs across the rows, which have two dims: so a nested tuple holds a constant."""
    return leaf(3, columns, 20).transpose(1, 2)


def odd_rows():
    x = leaf(600, 20001)
    F.cross_entropy(x, gt.zeros(600, dtype=gt.i64)).backward()
    x.softmax(-1).backward(x.detach())


def sums():
    x = across(40000).detach()
    x.max(-1), x.argmax(-1), x.cumsum(-1), x.T @ x.T.transpose(1, 2)
    x[:, :1] @ x.transpose(1, 2)


def large_products():
    odd = gt.zeros((2048, 2047), dtype=gt.bf16)
    odd @ odd.T


def indexing():
    table, rows = leaf(50, 6).T, gt.zeros(5000, dtype=gt.i32)
    table[rows].backward()
    table.detach()[rows] = 1


def decoding():
    query, cache, angles = gt.zeros((1, 2, 1, 16)), gt.zeros((1, 2, 4096, 16)), gt.rand((1, 8))
    F.scaled_dot_product_attention(F.rope(query, angles, angles), cache, cache)


def training():
    x = leaf(1, 32, 2, 16)
    heads = F.dropout(x, 0.1).cast(gt.bf16).transpose(1, 2)
    grads = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).backward()
    grads.clip_grad_norm(1.0)


def pooling_and_channel_norms():
    images = leaf(4, 8, 64, 64)
    for x in (images, images.permute(0, 3, 1, 2)):
        F.max_pool2d(F.batch_norm(x, None, None, training=True), 3, 2, 1).sum().backward()
    F.avg_pool2d(images, 3).sum().backward()


def convolutions():
    for groups in 1, 6:
        F.conv2d(leaf(2, 6, 9, 9), leaf(6, 6 // groups, 3, 3), stride=2, groups=groups).backward()


PATHS = {
    "convolutions": convolutions,
    "pooling and channel norms": pooling_and_channel_norms,
    "whole rows": lambda: row_ops(across(30)),
    "split rows": lambda: row_ops(across(40000)),
    "odd rows": odd_rows,
    **{work.__name__: work for work in (sums, large_products, indexing, decoding, training)},
}


def launches_of(work):
    with gt.dry_run("h100"), collecting_launches("h100") as launches:
        work()
    return launches


@pytest.mark.parametrize("work", PATHS.values(), ids=PATHS)
def test_path_compiles(work):
    written = [each for each in launches_of(work) if each.kernel.__module__ != codegen.__name__]
    check_compiles(written, "h100")


def test_the_paths_reach_every_kernel():
    """A kernel is a Triton function that returns nothing, and that no other calls."""
    files = [*Path(triton_kernels.__file__).parent.glob("*.py"), Path(codegen.__file__)]
    source = "".join(file.read_text("utf-8") for file in files)
    defined = set(re.findall(r"@triton.jit\ndef (\w+)\([^)]*\) -> None", source))
    used = set(re.findall(r"(?<!def )\b(\w+)\(", source))
    launched = {each.kernel.__name__ for work in PATHS.values() for each in launches_of(work)}
    assert {"softmax_wide", "merge_runs"} <= defined - used <= launched


def test_a_transposing_copy_is_wide_on_both_sides():
    launches = launches_of(lambda: gt.zeros((3, 256, 256)).transpose(1, 2).contiguous())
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
