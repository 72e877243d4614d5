import re
import subprocess
from dataclasses import replace

import pytest
import triton
import triton.language as tl

from benchmarks.production import WORKLOADS, launches_of
from gputensor.backends.cuda.compiling import sass
from gputensor.backends.cuda.compiling.compiler import compile_launch
from gputensor.backends.cuda.compiling.sass import disassemble, parse, successors
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Launch
from gputensor.backends.cuda.plan import updates
from gputensor.core.dtypes import f16, f32, f64, i64
from gputensor.core.errors import DeviceError
from tests.backends.cuda.kernels import matmul_launch, vector
from tests.backends.cuda.listings import code_of


@triton.jit
def assorted(singles, doubles, longs, halves):
    at = tl.arange(0, 512)
    x, y, k = tl.load(singles + at), tl.load(doubles + at), tl.load(longs + at)
    y = tl.floor(y) / (x.to(tl.float64) + k.to(tl.float64))
    k = tl.cumsum(k, 0) // (y.to(tl.int64) + x.to(tl.int64)) + tl.max(k)
    x = tl.rand(7, at) + y.to(tl.float32) + tl.atomic_add(singles + at, x)
    tl.store(doubles + at, tl.maximum(y, x))
    tl.store(longs + at, k)
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tile = tl.load(halves + square)
    tl.store(halves + square, tl.dot(tl.dot(tile, tile).to(tl.float16), tile, out_dtype=tl.float16))


def life_ranges(cubin_path):
    """By address, the registers that NVIDIA's own analysis marks as written and as read."""
    command = [triton.knobs.nvidia.nvdisasm.path, "-c", "-lrm", "narrow", cubin_path]
    lines = [x.split("// |") for x in subprocess.check_output(command, text=True).splitlines()]
    rows = [(line[0], line[1].split("|")) for line in lines if len(line) == 2]
    kinds = [title.strip().replace("GPR", "R").replace("PRED", "P") for title in rows[0][1]]
    digits = [
        cells for _, cells in rows[1 : 1 + next(n for n, r in enumerate(rows) if "#" in r[1][0])]
    ]
    names = {
        (table, column): f"{kind}{int(''.join(row[table][column] for row in digits))}"
        for table, kind in enumerate(kinds)
        for column, digit in enumerate(digits[-1][table])
        if digit.isdigit()
    }
    return {
        int(address[1], 16): [
            {name for (table, column), name in names.items() if cells[table][column] in marks}
            for marks in ("^x", "vx")
        ]
        for text, cells in rows
        if (address := re.search(r"/\*(\w+)\*/", text))
    }


def test_registers_agree_with_nvidias_own_analysis(tmp_path):
    tensors = [updates(vector(n, 4096, dtype)) for n, dtype in enumerate((f32, f64, i64, f16))]
    ptx, cubin = tmp_path / "kernel.ptx", tmp_path / "kernel.cubin"
    ptx.write_text(compile_launch(Launch(assorted, 1, tuple(tensors)), KNOWN_GPUS["h100"], 12).ptx)
    tools = triton.knobs.nvidia  # nvdisasm analyses only the cubins of its own major version
    ptxas = tools.ptxas if tools.nvdisasm.version < "13" else tools.ptxas_blackwell
    subprocess.check_call([ptxas.path, "--gpu-name=sm_90a", ptx, "-o", cubin])
    code, marked = disassemble(cubin.read_bytes()), life_ranges(cubin)
    assert {"HGMMA", "DFMA", "F2I", "ATOMG", "SHFL", "CALL"} <= {each.opcode for each in code}
    for each in code:
        if each.address in marked and each.opcode not in ("CALL", "RET"):
            writes, reads = marked[each.address]
            assert each.writes == writes, str(each)
            # NVIDIA counts what a guarded instruction may leave unchanged as read.
            unsure = {each.guard.lstrip("!"), *writes} if each.guard else set()
            if not (each.is_wgmma or each.opcode == "P2R"):
                assert each.reads - unsure == reads - unsure, str(each)


@pytest.mark.parametrize("gpu", ["t4", "a100", "h100", "b200"])
def test_a_loop_and_its_stalls_are_read_on_each_architecture(gpu):
    code = disassemble(compile_launch(matmul_launch(64, 64, 16, warps=4), KNOWN_GPUS[gpu]).cubin)
    assert [each.address for each in code] == list(range(0, 16 * len(code), 16))
    assert any(min(successors(code, at), default=at) < at for at in range(len(code)))
    # The padding after the end waits for nothing, and leaving takes the same time everywhere.
    assert {each.stall for each in code if each.opcode == "EXIT"} == {5}
    assert code[-1].opcode == "NOP" and code[-1].stall == 0


def test_the_operands_of_a_wgmma_are_ranges():
    shared, direct = code_of("""
        HGMMA.64x16x16.F32.BF16 R24, gdesc[UR4], RZ, !UPT
        HGMMA.64x8x16.F32.BF16 R24, R8, gdesc[UR4].tnspB, R24, gsb0
    """)
    assert shared.writes == {f"R{n}" for n in range(24, 32)}
    assert shared.reads == {"UR4", "UR5", "UR6", "UR7"}
    assert direct.reads == {"R8", "R9", "R10", "R11", "UR6", "UR7", "R24", "R25", "R26", "R27"}


def test_every_way_to_jump_is_followed():
    code = code_of("""
        .L_x_0:
        @P0 BRA `(.L_x_1)
        BRA.U !UP0, `(.L_x_1)
        CALL.REL.NOINC `($divide)
        @!P0 CALL.REL.NOINC `(.L_x_1)
        BRX R2 -0x50 (*"BRANCH_TARGETS .L_x_0,.L_x_1"*)
        BRA `(.L_x_0)
        .L_x_1:
        @P1 EXIT
        EXIT
        $divide:
        RET.REL.NODEC R4 `(kernel)
    """)
    expected = [(1, 6), (2, 6), (3,), (4, 6), (0, 6), (0,), (7,), (), ()]
    assert [successors(code, at) for at in range(len(code))] == expected


def test_what_cannot_be_read_is_an_error():
    with pytest.raises(DeviceError, match="nvdisasm cannot read a kernel"):
        disassemble(b"no cubin")
    with pytest.raises(DeviceError, match="in a form that gputensor cannot read"):
        parse("/*0000*/ EXIT ;")
    with pytest.raises(DeviceError, match="cannot tell where `0x0000: BRX R2` jumps"):
        code_of("BRX R2")


def test_kernels_read_together_are_as_each_alone():
    launches = launches_of(WORKLOADS["gpt2-dropout"], "h100")
    by_name = {launch.kernel.__name__: launch for launch in launches}
    cubins = [compile_launch(x, KNOWN_GPUS["h100"]).cubin for x in list(by_name.values())[-8:]]

    def without_labels(code):
        return [replace(x, operands=()) if x.targets or x.opcode == "BSSY" else x for x in code]

    for cubin, code in zip(cubins, sass.disassemble_together(cubins), strict=True):
        alone = sass.disassemble(cubin)
        assert without_labels(code) == without_labels(alone)
