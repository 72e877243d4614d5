"""The variables and attributes that a function's code names, and what it does with them."""

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR")
_GROWERS = ("append", "add", "extend")


@dataclass
class Names:
    """`used` and `called` are all of them. `read` leaves out `n += 1` and `log.append(x)`."""

    used: set[str] = field(default_factory=set)
    called: set[str] = field(default_factory=set)  # as methods
    read: set[str] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)

    def include(self, other: "Names") -> None:
        for kind, names in vars(other).items():
            getattr(self, kind).update(names)


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    """Identifiers in quotes count too, for `getattr`."""
    names, instructions = Names(), list(dis.get_instructions(code))
    targets = {
        _start(each)
        for each in instructions
        if each.opname in _STORES or (_is_method(each) and each.argval in _GROWERS)
    }
    for each in instructions:
        if each.opname == "IMPORT_NAME":
            names.imported.add(each.argval)
        elif _is_method(each):
            names.called.add(each.argval)
        elif each.opname in (*_LOADS, *_STORES) and each.argval:
            names.used.add(each.argval)
            if _start(each) not in targets:
                names.read.add(each.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.include(names_in(constant))
        for text in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(text, str) and text.isidentifier():
                names.include(Names(used={text}, read={text}))
    return names


def _start(instruction: dis.Instruction) -> object:
    """In `self.counts[0] += 1`, the loads of `self` and `counts` start where the store does."""
    where = instruction.positions
    return where and (where.lineno, where.col_offset)


def _is_method(instruction: dis.Instruction) -> bool:
    """From Python 3.12 on, it is a kind of LOAD_ATTR."""
    return instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr
