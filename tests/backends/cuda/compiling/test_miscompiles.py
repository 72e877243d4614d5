"""The two known miscompiles of wgmma kernels: found in machine code, and kept off the GPU."""

import pytest
import triton
import triton.language as tl

import gputensor as gt
from gputensor.backends.cuda.audit import audit
from gputensor.backends.cuda.compiling import compiler, miscompiles, sass
from gputensor.backends.cuda.compiling.compiler import compile_ahead, compile_launch
from gputensor.backends.cuda.compiling.miscompiles import wgmma_defects
from gputensor.backends.cuda.compiling.ptxas import assemblers, choose_ptxas
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Const, Launch
from gputensor.backends.cuda.plan import hinted, reads, writes
from tests.backends.cuda.kernels import matmul_launch, scale_launch, vector
from tests.backends.cuda.listings import code_of

H100 = KNOWN_GPUS["h100"]

FROM_SHARED = "HGMMA.64x16x16.F32.BF16 R24, gdesc[UR4], R24, gsb0"
DESCRIPTORS = "ULDC.64 UR4, c[0x0][0x210]\nULDC.64 UR6, c[0x0][0x218]"
OF_A = "ULDC.64 UR4, c[0x0][0x210]\nUMOV UR6, 0x40"  # which leaves UR7
DIVIDE = "$divide:\nMOV R2, RZ\nRET.REL.NODEC R4 `(kernel)"
CALL = "CALL.REL.NOINC `($divide)"

# The code between OF_A and the wgmma, and the register that nothing wrote.
DESCRIPTOR_CASES = {
    "written": ("UMOV UR7, URZ", None),
    "the last of the range": ("", "UR7"),
    "half of a pair": ("UMOV UR8, URZ; UIADD3.64 UR6, UR8, 0x2, URZ", "UR9"),
    "through a thread's register": ("IADD3 R2, R3, 0x1, RZ; R2UR UR7, R2", "R3"),
    "through a carry": (
        "UIADD3 UR8, UP0, UR9, 0x1, URZ; UIADD3.X UR7, URZ, URZ, URZ, UP0, !UPT", "UR9"
    ),
    "used for something else": ("UMOV UR7, UR9; UMOV UR7, URZ", None),
    "under a guard": ("@UP0 UMOV UR7, URZ", "UR7"),
    "under both guards": ("@UP0 UMOV UR7, URZ; @!UP0 UMOV UR7, 0x1", None),
    "under a guard that changes": (
        "@UP0 UMOV UR7, URZ; UISETP.GT.AND UP0, UPT, UR4, 0x1, UPT; @!UP0 UMOV UR7, 0x1",
        "UR7",
    ),
    "on one branch": ("@P0 BRA `(.L_x_0); UMOV UR7, URZ; .L_x_0:", "UR7"),
    "on the branch that matters": (
        "@P0 BRA `(.L_x_0); UMOV UR7, URZ; .L_x_0:; @P0 BRA `(.L_x_9)", None
    ),
    "on the wrong branch": ("@P0 BRA `(.L_x_0); UMOV UR7, URZ; .L_x_0:; @!P0 BRA `(.L_x_9)", "UR7"),
    "too late in a loop": (
        ".L_x_0:; UMOV UR7, UR9; UMOV UR9, URZ; @P0 BRA `(.L_x_0)",
        "UR9",
    ),
    "between two calls": (f"{CALL}; R2UR UR7, R2; {CALL}", None),
}  # fmt: skip


@pytest.mark.parametrize(("lines", "register"), DESCRIPTOR_CASES.values(), ids=DESCRIPTOR_CASES)
def test_a_descriptor_is_traced_to_its_sources(lines, register):
    text = f"{OF_A}; {lines}; {FROM_SHARED}; .L_x_9:; EXIT; {DIVIDE}"
    found = wgmma_defects(code_of(text.replace(";", "\n")))
    assert [each.partition("built from ")[2] for each in found] == (
        [f"{register}, which nothing wrote"] if register else []
    )


def product(left, ends_group=True):
    return f"HGMMA.64x16x16.F32.BF16 R24, {left}, gdesc[UR4], R24{', gsb0' * ends_group}"


def wait(pending):
    return f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}"


FIRST, SECOND, AGAIN = product("R8"), product("R12"), "@P0 BRA `(.L_x_0)"

# The code, and the register that it overwrites.
OPERAND_CASES = {
    "after a wait": (f"{FIRST}; {wait(0)}; MOV R8, RZ", None),
    "before it": (f"{FIRST}; MOV R11, RZ; {wait(0)}", "R11"),
    "beside the range": (f"{FIRST}; MOV R12, RZ; LDS.128 R4, [R0]; MOV R32, RZ", None),
    "by the end of a range": (f"{product('R6')}; LDSM.16.M88.4 R3, [R0]", "R6"),
    "by a wide product": (f"{product('R7')}; IMAD.WIDE R6, R0, 0x4, R2", "R7"),
    "beside a predicate": (f"{FIRST}; SHFL.BFLY PT, R9, R0, 0x1, 0x1f", "R9"),
    "a store writes nothing": (f"{FIRST}; STS.128 [R8], R8; STG.E desc[UR4][R8.64], R9", None),
    "an accumulator": (f"{FROM_SHARED}; CS2R R30, SRZ", "R30"),
    "by another wgmma": (f"{FIRST}; HGMMA.64x16x16.F32.BF16 R8, gdesc[UR4], RZ, !UPT", "R10"),
    "the older group is done": (f"{FIRST}; {SECOND}; {wait(1)}; MOV R8, RZ", None),
    "the newer is not": (f"{FIRST}; {SECOND}; {wait(1)}; MOV R12, RZ", "R12"),
    "one group of two": (f"{product('R8', False)}; {SECOND}; {wait(1)}; MOV R8, RZ", "R8"),
    "a group that never ends": (f"{product('R8', False)}; {wait(0)}; MOV R8, RZ", "R8"),
    "a guarded wait": (f"{FIRST}; @P0 {wait(0)}; MOV R8, RZ", "R8"),
    "a wait on one branch": (f"{FIRST}; @P0 BRA `(.L_x_1); {wait(0)}; .L_x_1:; MOV R8, RZ", "R8"),
    "a group on one branch": (
        f"{FIRST}; @P0 BRA `(.L_x_1); {SECOND}; .L_x_1:; {wait(1)}; MOV R8, RZ", "R8"
    ),
    "across a back edge": (f".L_x_0:; MOV R8, RZ; {FIRST}; {wait(1)}; {AGAIN}", "R8"),
    "taking turns in a loop": (
        f".L_x_0:; MOV R8, RZ; {FIRST}; {wait(1)}; MOV R12, RZ; {SECOND}; {wait(1)}; {AGAIN}", None
    ),
    "in a subroutine": (f"{product('R0')}; {CALL}", "R2"),
    "after a subroutine": (f"{FIRST}; {CALL}; MOV R8, RZ", "R8"),
    "at another call of it": (f"{CALL}; MOV R8, RZ; {FIRST}; {CALL}", None),
}  # fmt: skip


@pytest.mark.parametrize(("lines", "register"), OPERAND_CASES.values(), ids=OPERAND_CASES)
def test_operands_are_watched_until_a_wait_covers_them(lines, register):
    found = wgmma_defects(code_of(f"{DESCRIPTORS}; {lines}; EXIT; {DIVIDE}".replace(";", "\n")))
    overwritten = [each.partition("overwrites ")[2].partition(",")[0] for each in found]
    assert overwritten == ([register] if register else [])


@triton.jit
def narrow_products(x, y, p, q, w, out, other):
    rows, inner, columns = tl.arange(0, 64)[:, None], tl.arange(0, 128), tl.arange(0, 32)
    tall, flat = rows * 128 + inner[None, :], columns[:, None] * 128 + inner[None, :]
    left, right = tl.load(x + tall), tl.load(y + tall)
    first, second = tl.load(p + flat), tl.load(q + flat)
    at = rows * 32 + columns[None, :]
    scores, a, b = tl.dot(left, right.T), tl.dot(left, first.T), tl.dot(right, second.T)
    weights = tl.load(w + at)
    scores = tl.where(rows >= tl.arange(0, 64)[None, :], scores, 0)
    tl.store(out + at, a + tl.dot(scores.to(tl.bfloat16), weights))
    tl.store(other + at, b)


@triton.jit
def casting_product(a, b, c, depth, SIZE: tl.constexpr):
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for start in range(0, depth, SIZE):
        left = tl.load(a + rows * depth + start + columns).to(tl.bfloat16)
        total = tl.dot(left, tl.load(b + (start + rows) * SIZE + columns), total)
    tl.store(c + rows * SIZE + columns, total)


HALVES, SINGLES, RESULT = (
    reads(vector(0, 8192, gt.bf16)),
    reads(vector(1, 8192)),
    writes(vector(2, 8192)),
)
NARROW = Launch(narrow_products, 1, (*[HALVES] * 5, RESULT, RESULT))
CASTING = Launch(casting_product, 1, (SINGLES, HALVES, RESULT, hinted(128), Const(64)))


def defects_of(kernel):
    return wgmma_defects(sass.disassemble(kernel.cubin))


@pytest.fixture
def restart(monkeypatch):
    """Forgets what a new process would not know."""

    def restart():
        monkeypatch.setattr(compiler, "_compiled", {})
        miscompiles.reassembled.cache_clear()

    restart()
    return restart


@pytest.mark.skipif(choose_ptxas(90, 12).version != "12.8", reason="only ptxas 12.8 has the defect")
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_lost_descriptor_is_mended_by_another_ptxas_or_by_not_optimizing(
    is_alone, restart, monkeypatch, caplog
):
    others = assemblers(90)[: 0 if is_alone else None]
    monkeypatch.setattr(compiler, "assemblers", lambda *_: others)
    kernel = compile_launch(NARROW, H100, 12)
    assert "which nothing wrote" in kernel.replaces[0] and not defects_of(kernel)
    assert (kernel.ptxas.version == "12.8") == ("--opt-level=0" in kernel.ptxas_flags) == is_alone
    assert "narrow_products is miscompiled with ptxas 12.8 (the wgmma at" in caplog.text


def test_an_overwritten_operand_is_mended_by_waiting_with_a_ptxas_that_suits_the_driver(restart):
    compile_launch(CASTING, H100, 13)
    compile_ahead([CASTING], H100, 12)
    kernel = compile_launch(CASTING, H100, 12)
    assert "may still be reading" in kernel.replaces[0] and not defects_of(kernel)
    assert b"release 13" not in kernel.cubin and "--opt-level=0" not in kernel.ptxas_flags


def test_only_a_new_triton_with_a_new_ptxas_keeps_the_operand_and_the_audit_tells():
    is_fixed = not (triton.__version__ < "3.8" or choose_ptxas(90).miscompiles_wgmma)
    assert bool(audit(CASTING, H100).miscompiled) != is_fixed
    assert not audit(matmul_launch(), H100).miscompiled


def test_a_users_kernel_that_cannot_be_mended_is_never_launched(restart, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sass, "disassemble", lambda _: code_of(f"{FROM_SHARED}\nEXIT"))
    message = r"casting_product is miscompiled .* nothing wrote.* not launched. Triton 3.9 with"
    for device in (gt.dry_run("h100", compile_kernels=True), gt.Device("emulated")):
        with device, pytest.raises(gt.DeviceError, match=message):
            a, b = gt.ones((64, 64)), gt.ones((64, 64), dtype=gt.bf16)
            gt.launch(casting_product, 1, a, b, gt.zeros((64, 64)), 64, 64, writes="c")


def test_verdicts_are_cached_and_an_entry_without_one_is_checked(restart, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:  # as an older gputensor, or plain Triton, leaves it
        patch.setattr(compiler, "checked", lambda kernel: kernel)
        unchecked = compile_launch(CASTING, H100, 12)
    restart()
    mended = compile_launch(CASTING, H100, 12)
    assert mended.cache_entry == unchecked.cache_entry and mended.cubin != unchecked.cubin

    restart()
    with monkeypatch.context() as patch:
        patch.delattr(sass, "disassemble")
        patch.delattr(miscompiles, "assemble")
        assert compile_launch(CASTING, H100, 12) == mended
        compile_launch(scale_launch(32), H100)  # which has no wgmma

    restart()
    for path in tmp_path.glob("*/gputensor-*"):
        if b"still be reading" in path.read_bytes():
            path.write_bytes(b"[]")
    assert compile_launch(CASTING, H100, 12) == mended

    restart()
    monkeypatch.setattr(miscompiles, "_source_of_check", lambda: b"a stricter one")
    monkeypatch.setattr(miscompiles, "wgmma_defects", lambda _: ["a third defect"])
    monkeypatch.setattr(miscompiles, "_other_ways", lambda *_: ())
    with pytest.raises(gt.DeviceError, match="a third defect"):
        compile_launch(CASTING, H100, 12)
