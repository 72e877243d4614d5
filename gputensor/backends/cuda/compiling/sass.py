"""Reads a cubin's machine code (SASS), with the disassembler that comes with Triton.

for instruction in disassemble(compile_launch(launch, gpu).cubin):
    print(instruction.stall, instruction)
"""

import re
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import triton

from gputensor.core.errors import DeviceError

# A label, or an instruction with the two halves of its encoding.
_INSTRUCTION_BYTES = 16
_LINE = re.compile(
    r"^(\S+):$|/\*([0-9a-f]{4,})\*/ +(?:@(\S+) +)?([\w.]+) *(.*?) *; */\* 0x\w+ \*/\s*/\* (0x\w+)",
    re.MULTILINE,
)
_LABEL = re.compile(r"\.L_x_\d+|(?<=`\()[^)]+")
_REGISTER = re.compile(r"(desc\[)?\b(U?[RP])(\d+)(\.64)?")
_PREDICATE = re.compile(r"U?P[\dT]")
_SIZE = re.compile(r"(?:[USF]|BF)?(8|16|32|64|128|256)(?:x(\d))?")
_STALL_SHIFT = 41  # in the upper half

_JUMPS = {"BRA", "BRX", "BRXU", "JMP", "JMX", "JMXU", "CALL"}
_ENDS = {"EXIT", "RET", "KILL"}
_WITHOUT_RESULT = _JUMPS | _ENDS | {"BAR", "WARPSYNC", "NANOSLEEP"}
_PREDICATE_THEN_RESULT = {"LOP3", "ULOP3", "SHFL", "ATOM", "ATOMG", "ELECT", "MATCH", "R2UR"}
_DOUBLES = {"DADD", "DMUL", "DFMA", "DSETP"}
_LOADS = {"LD", "LDG", "LDS", "LDL", "LDC", "ULDC", "LDCU"}
_WIDE_TYPES = {"64", "F64", "S64", "U64"}


@dataclass(frozen=True)
class Instruction:
    address: int
    guard: str  # the predicate under which it runs, such as "!P0"; empty if it always does
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    stall: int  # cycles before its warp may issue the next. Waits for memory come on top
    targets: tuple[int, ...]  # where it may jump, as positions in the code
    is_call: bool  # to a subroutine. The assembler also uses CALL as a plain jump

    def __str__(self) -> str:
        guard, name = self.guard and f"@{self.guard} ", ".".join((self.opcode, *self.modifiers))
        return f"{self.address:#06x}: {guard}{name} {', '.join(self.operands)}".rstrip()

    @property
    def is_wgmma(self) -> bool:
        return self.opcode.endswith("GMMA")

    @property
    def falls_through(self) -> bool:
        """Whether the next instruction can follow, at once or when a subroutine returns."""
        if self.opcode not in _JUMPS | _ENDS or self.guard or self.is_call:
            return True
        return self.opcode == "BRA" and len(self.operands) > 1  # the first is a condition

    @property
    def access_bytes(self) -> int:
        """What each thread moves, if this is a load or a store."""
        sizes = filter(None, map(_SIZE.fullmatch, self.modifiers))
        return next((int(size[1]) // 8 * int(size[2] or 1) for size in sizes), 4)

    @cached_property
    def result_count(self) -> int:
        """How many of the operands are results. They come first."""
        if self.opcode in _WITHOUT_RESULT or not self.operands or "[" in self.operands[0]:
            return 0
        if self.opcode in ("VOTE", "VOTEU"):
            return len(self.operands) - 1
        if _PREDICATE.fullmatch(self.operands[0]):
            has_second = self.opcode in _PREDICATE_THEN_RESULT or self.opcode.endswith("PLOP3")
            return 2 if has_second or self.opcode.endswith("SETP") else 1
        carries = 0
        while carries + 2 < len(self.operands) and _PREDICATE.fullmatch(self.operands[carries + 1]):
            carries += 1
        return 1 + carries

    @cached_property
    def writes(self) -> frozenset[str]:
        """The registers that it sets, with each of a pair or a range named. Exact on sm_90."""
        return frozenset().union(*map(self.registers, range(self.result_count)))

    @cached_property
    def reads(self) -> frozenset[str]:
        """Those that its operands name, and not its guard. Exact for arithmetic on sm_90."""
        return frozenset().union(*map(self.registers, range(self.result_count, len(self.operands))))

    def registers(self, position: int) -> frozenset[str]:
        """Those of one operand, which names only the first of a pair or a range."""
        operand = self.operands[position]
        if operand in ("PR", "UPR"):  # the predicates that a mask picks
            mask = int(self.operands[-1], 0) if self.operands[-1].startswith("0x") else -1
            return frozenset(f"{operand[:-1]}{bit}" for bit in range(7) if mask >> bit & 1)
        names: list[str] = []
        for descriptor, kind, number, pair in _REGISTER.findall(operand):
            first, count = int(number), 2 if descriptor or pair else 1
            if operand.startswith("gdesc"):  # A's descriptor, unless A is in registers, then B's
                first, count = (first, 4) if position == 1 else (first + 2, 2)
            elif "[" not in operand and kind.endswith("R"):
                count = self._width(position)
            names += (f"{kind}{first + offset}" for offset in range(count))
        return frozenset(names)

    def _width(self, position: int) -> int:
        """How many registers a plain operand takes."""
        opcode, modifiers, is_result = self.opcode, self.modifiers, position < self.result_count
        if opcode.endswith("MMA"):
            return self._fragment_width(position)
        if opcode in ("LDSM", "STSM"):
            return self.matrix_count
        if opcode in _LOADS or opcode.startswith(("ST", "ATOM", "RED")):
            return max(self.access_bytes // 4, 1)
        if opcode in ("F2F", "F2I", "I2F", "FRND"):
            return 2 if self._converted_types()[not is_result] in _WIDE_TYPES else 1
        if "WIDE" in modifiers or (opcode in ("IMAD", "UIMAD") and "HI" in modifiers):
            is_addend = position == self.result_count + 2
            return 2 if is_addend or (is_result and "WIDE" in modifiers) else 1
        if opcode == "CS2R":
            return 1 if "32" in modifiers else 2
        return 2 if opcode in _DOUBLES or opcode == "LEPC" or "64" in modifiers else 1

    def _converted_types(self) -> tuple[str, str]:
        """To and from. A conversion leaves out the types that have 32 bits."""
        floats = [each for each in self.modifiers if re.fullmatch(r"B?F\d+", each)] or ["F32"]
        ints = [each for each in self.modifiers if re.fullmatch(r"[SU]\d+", each)] or ["S32"]
        if self.opcode == "F2I":
            return ints[0], floats[0]
        return floats[0], ints[0] if self.opcode == "I2F" else floats[-1]

    def _fragment_width(self, position: int) -> int:
        """The operands of a matrix instruction are D, A, B and C, in D = A @ B + C."""
        rows, columns, depth = self.matrix_shape
        threads, doubles = 128 if self.is_wgmma else 32, self.opcode == "DMMA"
        if position == 0 or position == (2 if self.operands[1].startswith("gdesc") else 3):
            bits = 64 if doubles else 16 if self.modifiers[1:2] == ("F16",) else 32
            return rows * columns * bits // (32 * threads)
        bits = 64 if doubles else 32 if "TF32" in self.modifiers else 16
        bits = 8 if self.opcode[0] in "IQ" else bits
        return (rows if position == 1 else columns) * depth * bits // (32 * threads)

    @property
    def matrix_count(self) -> int:
        """The 8 by 8 matrices that LDSM or STSM moves."""
        return int(self.modifiers[-1]) if self.modifiers[-1] in ("2", "4") else 1

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        """The rows, columns and depth of a matrix instruction: "64x256x16", or "16816"."""
        shapes = (re.fullmatch(r"(\d+)x(\d+)x(\d+)|(16|8)(8)(\d+)", x) for x in self.modifiers)
        rows, columns, depth = (int(n) for n in next(filter(None, shapes)).groups() if n)
        return rows, columns, depth


def disassemble(cubin: bytes) -> list[Instruction]:
    """The kernel's instructions in their order, and then those of its subroutines."""
    return parse(listing_of(cubin))


def disassemble_together(cubins: Sequence[bytes]) -> list[list[Instruction]]:
    """The same for kernels of sm_90, faster: nvdisasm takes 0.4 s to start.

    Their joined code has no symbols, so one with a subroutine is then read alone.
    """
    texts = list(map(_machine_code, cubins))
    listing = listing_of(b"".join(texts), "--binary=SM90a")
    listing = re.sub(r"(\bBRA\b[^;]*)0x(\w+) ?;", lambda m: f"{m[1]}`({_label(m[2])}) ;", listing)
    lines = re.split(r"(?m)^(?= +/\*[0-9a-f]{4,}\*/)", listing)[1:]
    found, start = [], 0
    for cubin, text in zip(cubins, texts):
        places = range(start, start + len(text) // _INSTRUCTION_BYTES)
        own = "".join(f".L_x_{n * _INSTRUCTION_BYTES}:\n{lines[n]}" for n in places)
        has_calls = re.search(rf"\b({'|'.join(set(_JUMPS) - {'BRA'})}|RET)\b", own)
        found.append(disassemble(cubin) if has_calls else parse(own, start * _INSTRUCTION_BYTES))
        start = places.stop
    return found


def _label(address: str) -> str:
    return f".L_x_{int(address, 16)}"


def _machine_code(cubin: bytes) -> bytes:
    """The executable sections of its ELF file."""
    start, size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    headers = (struct.unpack_from("<8xQ8xQQ", cubin, start + n * size) for n in range(count))
    return b"".join(cubin[at : at + length] for flags, at, length in headers if flags & 4)


def listing_of(cubin: bytes, form: str = "--print-code") -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.nvdisasm.path, form, "--no-dataflow", "-hex", path]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise DeviceError(
            f"nvdisasm cannot read a kernel ({result.stderr.strip()}); set TRITON_NVDISASM_PATH "
            "to one that is as new as the assembler"
        )
    return result.stdout


def parse(listing: str, origin: int = 0) -> list[Instruction]:
    """Read the output of `nvdisasm -hex`."""
    lines: list[list[str]] = []
    labels: dict[str, int] = {}
    for label, *line in _LINE.findall(listing):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(line)
    if not lines or len(lines) != len(re.findall(r"/\*[0-9a-f]{4,}\*/", listing)):
        raise DeviceError("nvdisasm printed instructions in a form that gputensor cannot read")
    code = []
    for address, guard, name, text, upper_half in lines:
        opcode, *modifiers = name.split(".")
        named = _LABEL.findall(text) if opcode in _JUMPS else []
        operands = re.sub(r"\.reuse| *\(\*.*\*\)", "", text).split(", ") if text else []
        targets = tuple(labels[label] for label in named if label in labels)
        instruction = Instruction(
            int(address, 16) - origin,
            "" if guard in ("PT", "UPT") else guard,
            opcode,
            tuple(modifiers),
            tuple(operands),
            int(upper_half, 16) >> _STALL_SHIFT & 0xF,
            targets,
            is_call=opcode == "CALL" and not any(label.startswith(".L_") for label in named),
        )
        if opcode in _JUMPS and not targets and not instruction.is_call:
            raise DeviceError(f"gputensor cannot tell where `{instruction}` jumps")
        code.append(instruction)
    return code


def successors(code: Sequence[Instruction], position: int) -> tuple[int, ...]:
    """What can run next. A subroutine counts as part of its call."""
    instruction = code[position]
    jumps = () if instruction.is_call else instruction.targets
    return (position + 1, *jumps) if instruction.falls_through else jumps
