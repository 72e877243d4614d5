"""Counts shared-memory bank conflicts, by running a kernel's address arithmetic for one warp.

This reads the machine code, because the assembler joins narrow accesses into wide ones.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gputensor.backends.cuda.compiling.sass import Instruction, successors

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
