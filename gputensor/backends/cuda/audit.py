"""What a launch's kernel compiles to on a given GPU: the facts that decide its speed."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from math import prod
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import triton
from numpy.typing import NDArray

from gputensor.backends.cuda.compiling.compiler import WARP_SIZE, compile_launch
from gputensor.backends.cuda.compiling.kernel_cache import kept_beside
from gputensor.backends.cuda.compiling.ptxas import CompiledKernel, assemble
from gputensor.backends.cuda.compiling.sass import Instruction, listing_of, parse, successors
from gputensor.backends.cuda.gpus import KB, Gpu
from gputensor.backends.cuda.launch import VECTOR_BYTES, Launch
from gputensor.core.layout import ceil_div

# Counts shared-memory bank conflicts, by running a kernel's address arithmetic for one warp.
#
# This reads the machine code, because the assembler joins narrow accesses into wide ones.

Lanes: TypeAlias = NDArray[np.int64]

_LANE = np.arange(32)
_ZERO = 0 * _LANE
_WORD = 2**32 - 1
_BANKS = 32  # of four bytes each

_ACCESSES = {"LDS", "STS", "LDSM", "STSM", "LDGSTS"}
_FIXED = {"SR_TID.X": _LANE, "SR_LANEID": _LANE, "PT": _ZERO + 1, "UPT": _ZERO + 1}
_FIXED |= dict.fromkeys(("RZ", "URZ", "SRZ"), _ZERO)
_SAME_IN_ALL_LANES = re.compile(r"U[RP]\d|c\[|SR_(CTAID|CgaCtaId)")
_TESTS: dict[str, Callable[..., Lanes]] = {
    "EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal,
    "GT": np.greater, "GE": np.greater_equal,
    "AND": np.bitwise_and, "OR": np.bitwise_or, "XOR": np.bitwise_xor,
}  # fmt: skip


class Wavefronts(NamedTuple):
    """The passes through shared memory that one instruction of one warp takes."""

    actual: int
    ideal: int  # without conflicts


class _Value(NamedTuple):
    """An unknown number that all lanes share, such as the start of a buffer, is taken as 0.

    That moves no lane against another, but says nothing of what a mask lets through.
    """

    lanes: Lanes
    is_exact: bool


# Registers, predicates and spill slots. Those that hold data are absent.
_State: TypeAlias = dict[str, _Value]


def shared_accesses(code: Sequence[Instruction]) -> dict[int, Wavefronts | None]:
    """By position in the code. None where the addresses could not be worked out.

    Each instruction is run once, on the first path that reaches it. Later turns of a loop, and
    other warps, shift all lanes alike.
    """
    found: dict[int, Wavefronts | None] = {}
    seen: set[int] = set()
    paths: list[tuple[int, _State]] = [(0, {})]
    while paths:
        position, state = paths.pop()
        if position in seen:
            continue
        seen.add(position)
        instruction = code[position]
        guard = _read(instruction.guard or "PT", state)
        active = guard.lanes != 0 if guard and guard.is_exact else _LANE >= 0
        if instruction.opcode in _ACCESSES and instruction.guard != "!PT":
            # What no lane does on the first turn, some may do later.
            lanes = active if active.any() else ~active
            found[position] = _wavefronts(instruction, state, lanes)
        if active.any():
            _run(instruction, state, active)
        for number, following in reversed(list(enumerate(successors(code, position)))):
            paths.append((following, dict(state) if number else state))
    return found


def _wavefronts(
    instruction: Instruction, state: _State, active: NDArray[np.bool_]
) -> Wavefronts | None:
    """A pass serves one word of each bank, to a group of lanes that together ask for 128 bytes."""
    address = _ZERO
    for term in next(x for x in instruction.operands if x[0] == "[").strip("[]").split("+"):
        name, _, scale = term.partition(".X")  # as in [R4.X16+UR5+0x100]
        if not (value := _read(name, state)):
            return None
        address = address + value.lanes * int(scale or 1) & _WORD
    size = max(instruction.access_bytes, 4)
    group = 128 // size
    if instruction.opcode in ("LDSM", "STSM"):  # eight lanes give the rows of each matrix
        size, group, active = 16, 8, 8 * instruction.matrix_count > _LANE
    elif instruction.opcode == "LDS" and any((address == address[_LANE ^ n]).all() for n in (1, 2)):
        group = min(2 * group, 32)  # neighbours that read the same count as one
    words = address[:, None] // 4 + np.arange(size // 4)
    asked = [words[active & (_LANE // group == number)] for number in range(32 // group)]
    passes = [int(np.bincount(np.unique(each) % _BANKS).max()) for each in asked if each.size]
    return Wavefronts(sum(passes), len(passes))


def _read(operand: str, state: _State) -> _Value | None:
    if re.fullmatch(r"-?0x\w+", operand):
        return _Value(_ZERO + (int(operand, 16) & _WORD), True)
    name = operand.lstrip("-~!")
    value = _Value(_FIXED[name], True) if name in _FIXED else state.get(name)
    if value is None and _SAME_IN_ALL_LANES.match(name):
        value = _Value(_ZERO, False)
    if value is None or name == operand:
        return value
    lanes = 1 - value.lanes if operand[0] == "!" else ~value.lanes + (operand[0] == "-") & _WORD
    return value._replace(lanes=lanes)


def _run(instruction: Instruction, state: _State, active: NDArray[np.bool_]) -> None:
    for name, new in _results(instruction, state).items():
        old = state.pop(name, None)
        if new and old and not active.all():
            new = _Value(np.where(active, new.lanes, old.lanes), new.is_exact and old.is_exact)
        if new:
            state[name] = new


def _results(instruction: Instruction, state: _State) -> dict[str, _Value | None]:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode in ("STL", "LDL") and (slot := re.search(r"\[R1(?:\+(\w+))?\]", str(instruction))):
        names = sorted(instruction.registers(opcode == "STL"), key=lambda name: int(name[1:]))
        slots = [f"stack {int(slot[1] or '0', 16) + 4 * n}" for n in range(len(names))]
        targets, sources = (slots, names) if opcode == "STL" else (names, slots)
        return {target: state.get(source) for target, source in zip(targets, sources)}
    results: dict[str, _Value | None] = dict.fromkeys(instruction.writes)
    inputs = [_read(each, state) for each in operands[instruction.result_count :]]
    if opcode == "SEL" and inputs[2] is None:  # as between the buffers of a pipeline
        inputs[2] = _Value(_ZERO, False)
    known = [each for each in inputs if each]
    if results and len(known) == len(inputs):
        lanes = _computed(opcode.removeprefix("U"), instruction.modifiers, [x.lanes for x in known])
        if lanes is not None:
            value = _Value(lanes & _WORD, all(each.is_exact for each in known))
            if opcode == "CS2R":
                return dict.fromkeys(results, value)
            if opcode.endswith("LOP3") and instruction.result_count == 2:
                nonzero = value._replace(lanes=_ZERO + (value.lanes != 0))
                return {operands[0]: nonzero, operands[1]: value}
            results[operands[opcode == "SHFL"]] = value
    return results


def _computed(opcode: str, modifiers: tuple[str, ...], inputs: list[Lanes]) -> Lanes | None:
    """The low word of the first result, for the integer instructions that addresses need."""
    if {"X", "EX", "16x2", "W"} & set(modifiers) or (opcode == "IMAD" and "HI" in modifiers):
        return None
    is_signed = not {"U32", "U64"} & set(modifiers)

    def typed(word: Lanes) -> Lanes:
        return (word ^ 2**31) - 2**31 if is_signed else word

    match opcode, inputs:
        case "MOV" | "S2R" | "S2UR" | "CS2R" | "R2UR" | "LDC", [a, *_]:
            return a
        case "IADD3" | "IADD" | "VIADD", _:
            return sum(inputs, _ZERO)
        case "IMAD", [a, b, c]:
            return a * b + c
        case "LEA", [a, b, shift] if "HI" not in modifiers:
            return (a << shift) + b
        case "LEA", [low, b, high, shift]:
            return ((high << 32 | low) << shift >> 32) + b
        case "LEA", [a, b, shift]:  # .HI.SX32
            return (typed(a) << shift >> 32) + b
        case "SHF", [low, shift, high]:
            pair, half = typed(high) << 32 | low, 32 * ("HI" in modifiers)
            return (pair << shift if "L" in modifiers else pair >> shift) >> half
        case "SGXT", [a, bits]:
            sign = (1 << bits >> 1) * is_signed
            return np.asarray((a & (1 << bits) - 1 ^ sign) - sign)
        case "LOP3", [a, b, c, table, _]:
            rows = (row for row in range(8) if table[0] >> row & 1)
            terms = (
                (a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in rows
            )
            return sum(terms, _ZERO)
        case "PRMT", [a, picks, b] if not (modifiers or (picks & 0x8888).any()):
            pair = b << 32 | a
            return sum(((pair >> 8 * (picks >> 4 * n & 7) & 255) << 8 * n for n in range(4)), _ZERO)
        case "SEL", [a, b, choice]:
            return np.where(choice, a, b)
        case "ISETP", [a, b, other]:
            return _TESTS[modifiers[-1]](_TESTS[modifiers[0]](typed(a), typed(b)), other)
        case "SHFL", [a, lane, _] if "IDX" in modifiers:
            return a[lane % 32]
    return None


# Where a compiled kernel spends its time: its inner loops and its epilogue, and what each costs.
#
# The counts are static, and for one thread: each instruction of a region counts once, on whichever
# side of a branch it lies. They are not times.

UNITS = {
    "scores": "score",
    "edges": "score",
    "products": "turn",
    "epilogue": "element",
    "stream": "byte",
}

_GLOBAL_STORES = {"STG", "UTMASTG", "UTMAREDG", "RED", "REDG"}
_GLOBAL_ACCESSES = {"LDG", "STG", "LDGSTS"}


class CodeRegion(NamedTuple):
    """The kinds, and the unit of work that each one's costs are divided by:

    - "scores", what every turn runs of a matrix loop with exponentials, as in attention: one score.
    - "edges", what only some turns of that loop run, as on the causal diagonal: one score.
    - "products", any other matrix loop: one turn.
    - "epilogue", what follows the matrix loops: one element of the output tile.
    - "stream", a loop of another kernel, or all of it if it has none: one byte of global memory.
    """

    kind: str
    address: int  # of its first instruction
    units: float
    instructions: int
    branches: int
    stall_cycles: int
    bank_conflicts: float | None  # passes through shared memory ÷ the fewest possible, if known


def regions_of(kernel: CompiledKernel, warps: int) -> list[CodeRegion]:
    """`warps` are the launch's, since each specialized group of as many has code of its own.

    There are none for tcgen05, whose products run apart from the threads' instructions.
    """
    if "tcgen05.mma" in kernel.ptx:
        return []
    cubin = kernel.cubin
    listing = kept_beside(kernel.cache_entry, b"SASS" + cubin, lambda: listing_of(cubin).encode())
    dots = re.findall(r"tt\.dot .*-> tensor<((?:\d+x)+)", kernel.triton_ir)
    tiles = [prod(map(int, shape.split("x")[:-1])) / (WARP_SIZE * warps) for shape in dots]
    return regions_in(parse(listing.decode()), tiles)


def regions_in(code: Sequence[Instruction], tiles: Sequence[float]) -> list[CodeRegion]:
    """`tiles` has the elements that a thread holds of each matrix product's result, in order."""
    flow, accesses = _Flow(code), shared_accesses(code)
    regions = []
    for kind, positions, units in _matrix_parts(flow, tiles) if tiles else _streams(flow):
        body = [code[at] for at in sorted(positions)]
        passes = [accesses[at] for at in positions if at in accesses]
        known = [each for each in passes if each]
        conflicts = sum(x.actual for x in known) / sum(x.ideal for x in known) if known else 1.0
        region = CodeRegion(
            kind,
            body[0].address,
            units,
            instructions=len(body),
            branches=sum(bool(each.targets) for each in body),
            stall_cycles=sum(each.stall for each in body),
            bank_conflicts=conflicts if len(known) == len(passes) else None,
        )
        regions.append(region)
    return regions


class _Flow:
    """The control flow. In `order`, only the jumps that close a loop go backwards."""

    def __init__(self, code: Sequence[Instruction]) -> None:
        self.code = code
        self.after = {0: successors(code, 0)}
        finished, path = [], [(0, iter(self.after[0]))]
        while path:
            unseen = next((at for at in path[-1][1] if at not in self.after), None)
            if unseen is None:
                finished.append(path.pop()[0])
            else:
                self.after[unseen] = successors(code, unseen)
                path.append((unseen, iter(self.after[unseen])))
        self.order = finished[::-1]
        self.rank = {at: rank for rank, at in enumerate(self.order)}
        self.before: dict[int, list[int]] = {at: [] for at in self.order}
        for at in self.order:
            for following in self.after[at]:
                self.before[following].append(at)

    def innermost_loops(self, around: Collection[int]) -> list[list[int]]:
        """The smallest loops that hold any of these positions, each in `order` from its head."""
        loops = []
        for head in self.order:
            body, new = {head}, [at for at in self.before[head] if self.rank[at] >= self.rank[head]]
            is_loop = bool(new)
            while new:
                if (at := new.pop()) not in body and self.rank[at] > self.rank[head]:
                    body.add(at)
                    new += self.before[at]
            if is_loop and not body.isdisjoint(around):
                loops.append(body)
        inner = [body for body in loops if not any(other < body for other in loops)]
        return [sorted(body, key=self.rank.__getitem__) for body in inner]

    def conditional_runs(self, loop: Sequence[int]) -> Iterator[list[int]]:
        """The stretches of a loop that some turns jump over."""
        place = {at: number for number, at in enumerate(loop)} | {loop[0]: len(loop)}
        run: list[int] = []
        furthest = 0
        for number, at in enumerate(loop):
            if number < furthest:
                run.append(at)
            elif run:
                yield run
                run = []
            furthest = max(furthest, *(place.get(each, 0) for each in self.after[at]))
        yield run

    def downstream(self, starts: Iterable[int], backwards: bool = False) -> set[int]:
        """These, and all that they lead to (or that leads to them) without going round a loop."""
        edges, reached = self.before if backwards else self.after, set(starts)
        for at in self.order[:: -1 if backwards else 1]:
            if at in reached:
                reached.update(x for x in edges[at] if (self.rank[x] < self.rank[at]) == backwards)
        return reached


_Part = tuple[str, Collection[int], float]


def _matrix_parts(flow: _Flow, tiles: Sequence[float]) -> Iterator[_Part]:
    """A persistent kernel's epilogue is the conditional part of its loop that stores."""
    code = flow.code
    on_tensor_cores = {at for at in flow.order if code[at].opcode.endswith("MMA")}
    products = on_tensor_cores or {at for at in flow.order if code[at].opcode in ("FFMA", "DFMA")}
    loops, output_tile = flow.innermost_loops(products), tiles[0]
    multiplying = on_tensor_cores.union(*loops)
    epilogue = flow.downstream(multiplying) - flow.downstream(multiplying, backwards=True)
    for loop in loops:
        runs = list(flow.conditional_runs(loop))
        for run in runs:
            stores = any(code[at].opcode in _GLOBAL_STORES for at in run)
            if stores and on_tensor_cores.isdisjoint(run):
                epilogue.update(run)
        step = set(loop) - epilogue
        if any("EX2" in code[at].modifiers for at in step):
            output_tile = tiles[-1]
            edges = step & {at for run in runs for at in run}
            yield "scores", step - edges, tiles[0]
            if edges:
                yield "edges", edges, tiles[0]
        elif step & products:
            yield "products", step, 1
    if epilogue:
        yield "epilogue", epilogue, output_tile


def _streams(flow: _Flow) -> Iterator[_Part]:
    code = flow.code
    moved = {at: code[at].access_bytes for at in flow.order if code[at].opcode in _GLOBAL_ACCESSES}
    loops = [(loop, sum(moved.get(at, 0) for at in loop)) for loop in flow.innermost_loops(moved)]
    total = sum(moved.values())
    # A loop that reads a word or two a turn searches a table, and the work comes after it.
    streaming = [(loop, nbytes) for loop, nbytes in loops if nbytes >= min(VECTOR_BYTES, total / 2)]
    for part, nbytes in streaming or [(flow.order, total)]:
        if nbytes:
            yield "stream", part, nbytes


@cache
def registers_and_spills(kernel: CompiledKernel) -> tuple[int, int]:
    """Per thread: its registers, and the bytes of spill stores."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        usage = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    # The stack also holds local arrays. Only the assembler's log tells spills from those.
    log = "" if stack == "0" else assembler_log(kernel)
    return int(registers), sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


@cache
def assembler_log(kernel: CompiledKernel) -> str:
    """Triton keeps none, so this assembles the kernel again."""
    return assemble(kernel.ptxas, kernel.ptx, ["-v", *kernel.ptxas_flags])[1]


# The report on one launch.

_MATRIX_INSTRUCTIONS = {
    "tcgen05.mma": "tcgen05",
    "wgmma.mma_async": "wgmma",
    "mma.sync": "mma.sync",
}


class Audit(NamedTuple):
    kernel: str
    registers: int  # per thread
    spill_bytes: int
    shared_memory: int
    widest_load: int  # from global memory, in bytes per thread; 0 if there is none
    widest_store: int
    matrix_instruction: str | None  # "mma.sync", "wgmma" or "tcgen05"
    uses_cp_async: bool
    has_float_atomics: bool
    tma_loads: bool  # whole blocks, through tensor descriptors; they count as 16 bytes wide
    tma_stores: bool
    miscompiled: tuple[str, ...] = ()  # defects for which it had to be assembled again
    regions: tuple[CodeRegion, ...] = ()  # its inner loops and its epilogue, if they were asked for

    @property
    def loads_asynchronously(self) -> bool:
        return self.uses_cp_async or self.tma_loads


def audit(launch: Launch, gpu: Gpu, with_regions: bool = False) -> Audit:
    """Compile the launch and describe the result. Regions need the disassembler, which is slow.

    Raises DeviceError if the kernel is over the GPU's shared memory, if its parameter list is
    not what the launcher packs, or if every way to assemble it is miscompiled.
    """
    kernel = compile_launch(launch, gpu)
    ptx = re.sub(r"//.*|\.file.*", "", kernel.ptx)
    copies = re.findall(r"\bcp\.async\.c[ag]\.shared\.global\S* +\[.*?\], *\[.*?\], *(\w+)", ptx)
    targets = re.findall(r"\bcp\.(?:reduce\.)?async\.bulk\.tensor\.\dd\.(shared|global)", ptx)
    tma_loads, tma_stores = "shared" in targets, "global" in targets
    return Audit(
        kernel.name,
        *registers_and_spills(kernel),
        kernel.shared_memory,
        widest_load=max(_widest("ld", ptx), VECTOR_BYTES * tma_loads, *(int(n, 0) for n in copies)),
        widest_store=max(_widest("st", ptx), VECTOR_BYTES * tma_stores),
        matrix_instruction=next(
            (name for op, name in _MATRIX_INSTRUCTIONS.items() if op in ptx), None
        ),
        uses_cp_async=bool(copies),
        has_float_atomics=bool(re.search(r"\b(?:atom|red)\.\S*\.b?f(?:16|32|64)", ptx)),
        tma_loads=tma_loads,
        tma_stores=tma_stores,
        miscompiled=kernel.replaces,
        regions=tuple(regions_of(kernel, launch.warps)) if with_regions else (),
    )


def most_warps(gpu: Gpu) -> int:
    return {75: 32, 80: 64, 90: 64, 100: 64}.get(gpu.arch, 48)


def resident_warps(found: Audit, warps: int, gpu: Gpu) -> int:
    """How many warps of such programs fit a multiprocessor's registers and shared memory."""
    # Each quarter of a multiprocessor has 512 registers for a lane, and hands them out in eights.
    by_registers = 4 * (64 // ceil_div(found.registers, 8))
    reserved = KB if gpu.arch >= 80 else 0  # for each program
    by_memory = (gpu.shared_memory + reserved) // max(found.shared_memory + reserved, 1)
    most_programs = most_warps(gpu) // (3 if gpu.arch == 86 else 2)
    return warps * min(min(by_registers, most_warps(gpu)) // warps, by_memory, most_programs)


def serializes_products(launch: Launch, gpu: Gpu) -> bool:
    """Whether the assembler makes each `wgmma` wait for the last, which the PTX does not show."""
    kernel = compile_launch(launch, gpu)
    return "wgmma" in kernel.ptx and "are serialized" in assembler_log(kernel)


def _widest(instruction: str, ptx: str) -> int:
    pattern = rf"\b{instruction}\.(?:\w+\.)*?global\S*?(?:\.v(\d))?\.[busf](\d+)\s"
    found = re.findall(pattern, ptx)
    return max((int(lanes or 1) * int(bits) // 8 for lanes, bits in found), default=0)
