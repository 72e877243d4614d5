"""Follows one program through its kernel's compiled PTX, to see what each warp asks of memory.

Only integer instructions are carried out, which is all that addresses, masks and loops depend on.
Every other result is 0. Each element of a tensor holds its own offset, so that indices differ.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from gputensor.backends.cuda.compiling.compiler import compile_launch
from gputensor.backends.cuda.launch import CallScalar, Const, Pointer

SECTOR = 32  # the bytes that any access to global memory moves
_SLOT_BITS = 44

_TYPES = {"pred": np.bool_} | {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in ("si", "uu", "bu")
    for bits in (8, 16, 32, 64)
}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
_OPERATIONS = {
    **dict.fromkeys(("mov", "cvt", "cvta", "shfl"), lambda a, *_: a),
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "selp": lambda a, b, choice: np.where(choice, a, b),
    "bfe": lambda a, at, count: a << (8 * a.itemsize - at - count) >> (8 * a.itemsize - count),
}
_OPERATIONS |= {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
_OPERATIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
_OPERATIONS |= {"shl": np.left_shift, "shr": np.right_shift, "rem": np.fmod}
_OPERATIONS |= {"min": np.minimum, "max": np.maximum}


@dataclass
class Traffic:
    """Bytes are keyed by (slot, "ld" or "st"), and count once for each warp's instruction."""

    useful: Counter = field(default_factory=Counter)
    moved: Counter = field(default_factory=Counter)  # in whole sectors
    wide: Counter = field(default_factory=Counter)  # the useful bytes of 16-byte accesses
    executed: Counter = field(default_factory=Counter)  # instructions, by their full names


def trace(launch, gpu, program, *, scalars=(), stored=None):
    """`stored`, if given, is the value of every element."""
    kernel = compile_launch(launch, gpu)
    instructions, labels = _parsed(kernel.ptx)
    thread, traffic = np.arange(kernel.threads), Traffic()
    values = defaultdict(lambda: 0 * thread, {"%tid.x": thread, "%ctaid.x": 0 * thread + program})
    for number, value in enumerate(_parameters(launch.arguments, scalars)):
        values[f"{kernel.name}_param_{number}"] += value

    def read(name):
        base, _, offset = name.partition("+")
        return values[base] + int(offset or 0) if base[0] not in "-0123456789" else number_of(base)

    @cache
    def number_of(text):
        number = int(re.sub("^0[fd]", "0x", text), 0)  # a float is written as its bits
        return np.full(thread.shape, number % 2**64, np.uint64).view(np.int64)

    at = 0
    while instructions[at][1] != ["ret"]:
        guard, (op, *suffixes), operands = instructions[at]
        at += 1
        active = (values[guard.lstrip("!")] != 0) ^ guard.startswith("!") if guard else thread >= 0
        traffic.executed[".".join((op, *suffixes))] += 1
        if op == "bra":
            at = labels[operands[0]] if active[0] else at
        elif op == "ld" and "param" in suffixes:
            values[operands[0]] = values[operands[1]]
        elif op == "cp" and "global" in suffixes:
            width = int(operands[2], 0)
            _count(traffic, "ld", read(operands[1]), width, active & (read(operands[-1]) > 0))
        elif op in ("ld", "st") and "global" in suffixes:
            address, size = read(operands[-1 if op == "ld" else 0]), int(suffixes[-1][1:]) // 8
            _count(traffic, op, address, size * (len(operands) - 1), active)
            for lane, name in enumerate(operands[:-1] if op == "ld" else ()):
                element = address % 2**_SLOT_BITS // size + lane if stored is None else stored
                values[name] = np.where(active, element, values[name])
        elif (result := _computed(op, suffixes, operands, read)) is not None:
            values[operands[0]] = np.where(active, result.astype(np.int64), values[operands[0]])
    return traffic


def _computed(op, suffixes, operands, read):
    types = [_TYPES.get(suffix) for suffix in suffixes[-2 if op == "cvt" else -1 :]]
    function = _COMPARISONS.get(suffixes[0]) if op == "setp" else _OPERATIONS.get(op)
    if function is None or any(each is None for each in types):
        return None
    arguments = [read(name).astype(types[-1]) for name in operands[1:]]
    if "wide" in suffixes or "hi" in suffixes:
        arguments = [*(each.astype(np.int64) for each in arguments[:2]), *map(read, operands[3:])]
    with np.errstate(all="ignore"):
        result = function(*arguments)
    return result >> 8 * types[0].itemsize if "hi" in suffixes else result


def _count(traffic, kind, addresses, width, active):
    if active.any():
        slot = int(addresses[active][0] >> _SLOT_BITS) - 1
        assert slot >= 0, "an address came from an instruction that is not followed"
        by_warp = (addresses + (np.arange(len(active)) // 32 << 56))[active]
        useful = len(np.unique(by_warp)) * width
        traffic.useful[slot, kind] += useful
        traffic.wide[slot, kind] += useful * (width == 16)
        traffic.moved[slot, kind] += len(np.unique(by_warp // SECTOR)) * SECTOR


def _parameters(arguments, scalars):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _parameters(argument, scalars)
        elif isinstance(argument, Pointer):
            operand = argument.operand
            skew = 0 if operand.slot_aligned else operand.dtype.size_in_bytes
            yield (operand.slot + 1 << _SLOT_BITS) + operand.byte_offset + skew
        elif isinstance(argument, CallScalar):
            yield dict(enumerate(scalars)).get(argument.index, 0)
        elif not isinstance(argument, Const):
            yield argument.value


@cache
def _parsed(ptx):
    """Each instruction as (guard, the parts of its name, operands), and where each label leads."""
    body = re.sub(r"//.*|\.loc\s.*", "", ptx[ptx.index("{", ptx.index(".entry")) :])
    instructions, labels = [], {}
    for statement in body[: body.rindex("ret;") + 3].split(";"):
        words = re.sub(r"[{}\[\],]", " ", re.sub(r"\s*\+\s*", "+", statement)).split()
        while words and words[0].endswith(":"):
            labels[words.pop(0)[:-1]] = len(instructions)
        guard = words.pop(0)[1:] if words and words[0].startswith("@") else ""
        if words and not words[0].startswith("."):
            instructions.append((guard, words[0].split("."), words[1:]))
    return instructions, labels
