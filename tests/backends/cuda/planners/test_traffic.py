"""What programs ask of memory, seen by following their compiled code for an H100."""

from functools import cache
from math import prod

import pytest

import gputensor as gt
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.core.primitives import Attention, AttentionBackward, AttentionForm
from gputensor.nn import functional as F
from tests.backends.cuda.planners.harness import argument, plan_for, signature
from tests.backends.cuda.planners.traffic import Traffic, trace
from tests.compile_check import collecting_launches

H100 = KNOWN_GPUS["h100"]
ELEMENTS = 2**25  # 64 MB of bf16


def zeros(*shape, dtype=gt.bf16):
    return gt.zeros(shape, dtype=dtype)


ROW_OPS = {
    "softmax": lambda x, weight, labels: x.softmax(-1),
    "rms_norm": lambda x, weight, labels: x.rms_norm(weight, 1e-6),
    "layer_norm": lambda x, weight, labels: F.layer_norm(x, weight.shape, weight),
    "cross_entropy": lambda x, weight, labels: F.cross_entropy(x, labels, reduction="none"),
}
OTHER_OPS = {
    "sum": lambda x, *_: x.sum(-1),
    "argmax": lambda x, *_: x.argmax(-1),
    "cumsum": lambda x, *_: x.cumsum(-1),
    "copy": lambda x, *_: x.clone().contiguous(),
}


@cache
def passes(op, rows, columns, across=False):
    """The launches that go through a whole matrix: those of the op, and those of its gradient."""
    with gt.dry_run("h100"):
        x = zeros(columns, rows).T if across else zeros(rows, columns)
        others = zeros(columns), zeros(rows, dtype=gt.i64)
        x = x.detach().requires_grad_(op in ROW_OPS)
        with collecting_launches(H100) as forward:
            y = (ROW_OPS | OTHER_OPS)[op](x, *others)
        with collecting_launches(H100) as backward:
            if op in ROW_OPS:
                y.backward((x if y.shape == x.shape else y).detach())

    def large(launch):
        if launch.kernel.__name__ == "cross_entropy" and not argument(launch, "SCAN").value:
            return False  # it merges the splits, and reads one logit a row
        return bool(large_slots(launch, rows * columns))

    written = [launch for launch in backward if "x" in launch.kernel.arg_names or op == "softmax"]
    return list(filter(large, forward)), list(filter(large, written))


def large_slots(launch, elements):
    return {x.slot for x in operands(launch.arguments) if prod(x.shape) > 0.99 * elements}


def operands(arguments):
    for each in arguments:
        if isinstance(each, tuple):
            yield from operands(each)
        elif hasattr(each, "operand"):
            yield each.operand


def matrix_traffic(launches, elements, program=0):
    """Of the tensors that are that large, if every program did as this one. Keyed by ld or st."""
    total = Traffic()
    for launch in launches:
        found = trace(launch, H100, program, stored=0)
        slots = large_slots(launch, elements)
        for name in ("useful", "moved", "wide"):
            for (slot, kind), count in getattr(found, name).items():
                getattr(total, name)[kind] += count * launch.programs * (slot in slots)
    return total


def share(part, whole):
    return min(part[kind] / count for kind, count in whole.items() if count)


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("op", ROW_OPS | OTHER_OPS)
def test_64_mb_of_any_shape_fill_the_gpu(op, across):
    for size in [1, 2, 3, 8, 17, 100, 131, 197, 512, 1000, 1024, 2049, 4096]:
        for shape in (size, ELEMENTS // size), (ELEMENTS // size, size):
            forward, backward = passes(op, *shape, across)
            assert forward and min(each.programs for each in forward + backward) >= 132, shape


@pytest.mark.parametrize(
    ("op", "columns", "forward_reads", "backward_reads"),
    [
        *((op, 8192, 1, 1) for op in ROW_OPS),
        *((op, 32768, 1, 2) for op in ("softmax", "rms_norm", "layer_norm")),
        *((op, 65536, 2, 2) for op in ("softmax", "rms_norm", "layer_norm")),
        ("cross_entropy", 65536, 1, 1),
    ],
)
def test_how_often_rows_are_read(op, columns, forward_reads, backward_reads):
    inputs = 1, 1 if op == "cross_entropy" else 2
    all_launches = passes(op, ELEMENTS // columns, columns)
    for launches, tensors, reads in zip(all_launches, inputs, (forward_reads, backward_reads)):
        found = matrix_traffic(launches, ELEMENTS)
        # The first program may have a row more than others, and layer norm rereads one tile.
        assert reads <= found.useful["ld"] / (2 * ELEMENTS * tensors) <= reads * 1.06
        assert share(found.wide, found.useful) > 0.98


@pytest.mark.parametrize("op", ["softmax", "rms_norm", *OTHER_OPS])
@pytest.mark.parametrize(
    ("rows", "columns", "across", "least"),
    [
        (2**21, 16, False, 1),
        (8192, 4096, True, 1),
        (3, 2**25 // 3, True, 0.5),  # a warp's few bytes start anywhere in a sector
    ],
)
def test_accesses_use_the_sectors_that_they_touch(op, rows, columns, across, least):
    for launches in filter(None, passes(op, rows, columns, across)):
        found = matrix_traffic(launches, rows * columns)
        assert share(found.useful, found.moved) >= least


@pytest.mark.parametrize("op", ["softmax", "cross_entropy"])
def test_rows_of_an_odd_vocabulary_keep_wide_accesses(op):
    for launch in (each for launches in passes(op, 1024, 50257) for each in launches):
        found = matrix_traffic([launch], 1024 * 50257, program=5)  # its row starts out of line
        assert share(found.wide, found.useful) > 0.95


def test_an_odd_length_keeps_wide_accesses():
    found = matrix_traffic(passes("copy", 1, ELEMENTS + 1)[0], ELEMENTS)
    assert share(found.wide, found.useful) > 0.99


def causal(on_device):
    return AttentionForm(
        masked=False, offset_on_device=on_device, drops=False, causal=True, allow_tf32=False
    )


def count(found, *parts):
    return sum(n for name, n in found.executed.items() if all(part in name for part in parts))


def test_causal_attention_skips_hidden_blocks_and_masks_only_the_diagonal():
    x, statistics = signature((1, 2, 512, 64), gt.bf16), signature((2, 1, 2, 512), gt.f32)
    launches = [
        *plan_for("h100", Attention(causal(False)), x, x, x, x, statistics).launches,
        *plan_for(
            "h100", AttentionBackward(causal(False)), *[x] * 4, statistics, *[x] * 4
        ).launches,
    ]
    for launch in launches:
        form = argument(launch, "FORM").value
        block = max(form.queries, form.keys)
        traces = [trace(launch, H100, program) for program in range(launch.programs)]
        scores = [count(found, "ex2.approx.ftz") * 32 * launch.warps for found in traces]
        # Both heads start with their longest walk. Forward, each step has two more for a thread.
        walks = [block * length for length in range(512, 0, -block) for _ in range(2)]
        assert scores == pytest.approx(walks, rel=0.07)
        assert not any(count(found, "ex2.approx.f32") for found in traces)
        longest, *_, shortest = (count(found, "selp", "32") for found in traces)
        masked = block * block / (32 * launch.warps)
        assert masked <= shortest and longest - shortest < 0.75 * masked * (512 // block - 1)


def test_decoding_reads_the_filled_part_of_each_key_head_once():
    position = 700
    q, cache = signature((1, 9, 1, 64), gt.bf16), signature((1, 3, 4096, 64), gt.bf16)
    tensors = q, cache, cache, signature((), gt.i64), q, signature((2, 1, 9, 1), gt.f32)
    launch, _merge = plan_for("h100", Attention(causal(True)), *tensors).launches
    assert launch.programs >= H100.multiprocessors
    traces = [trace(launch, H100, program, stored=position) for program in range(launch.programs)]
    for slot in (1, 2):
        assert sum(found.moved[slot, "ld"] for found in traces) == 3 * (position + 1) * 64 * 2
