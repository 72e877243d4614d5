"""Watches a function run, to learn which lines it runs and which attributes they touch."""

import dis
import gc
import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import pairwise
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from gputensor.autograd.trees import is_plain
from gputensor.compiler.guards.known_code import is_numpy, is_trusted

# The variables and attributes that each line of some code can touch, read from its bytecode.

ANY_NAME = "*"  # stands for all of an object's attributes
CALL = "()"  # follows the name of an attribute that is only called

_BY_NAME = ("getattr", "hasattr", "setattr", "delattr", "vars")
_METHODS_BY_NAME = ("__getattribute__", "__setattr__", "__delattr__")
# Native attributes that reach state, or the world, without naming it.
_OPAQUE = re.compile(
    r"__(reduce|reduce_ex|getstate|dir|subclasses|globals|builtins|closure|traceback)__"
    r"|__(get|set|delete)__"
    r"|(gi|cr|ag)_frame|format(_map)?|tofile|dump|ctypes"
)
_ATTRIBUTES = re.compile(r"(LOAD|STORE|DELETE)_(ATTR|METHOD|SUPER_ATTR)|IMPORT_FROM")
_GLOBALS = re.compile(r"(LOAD|STORE|DELETE)_(GLOBAL|NAME)|LOAD_FROM_DICT_OR_GLOBALS")
_FIELD_ATTRIBUTE = re.compile(r"\{[^{}:]*\.")  # as in "{0.lr}".format
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_NAMING, _JUMPS = ({dis.opname[code] for code in codes} for codes in (dis.hasname, dis.hasjrel))
_IGNORED = ("EXTENDED_ARG", "NOP", "KW_NAMES", "PRECALL")


class Variable(NamedTuple):
    """`self.config` is the variable `self` with the path ("config",)."""

    name: str
    is_global: bool = False
    path: tuple[str, ...] = ()


@dataclass
class Line:
    """`attributes` are listed by the variable that holds their owner, or None if none does.

    `accessors` are globals such as `getattr`, whose calls are accounted for in `attributes`.
    `compared` has the two sides of each `is`. `opaque` says what else the line does, that cannot
    be accounted for.
    """

    globals: set[str] = field(default_factory=set)
    accessors: set[str] = field(default_factory=set)
    cells: set[str] = field(default_factory=set)
    rebound: set[str] = field(default_factory=set)  # globals, attributes and outer functions' cells
    attributes: dict[Variable | None, set[str]] = field(default_factory=dict)
    compared: list[tuple[Variable | None, ...]] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)
    opaque: str | None = None


class _Step(NamedTuple):
    """An instruction that does one thing, whichever version of Python made it."""

    op: str
    value: Any
    effect: int  # on the depth of the stack
    line: int | None
    joins: bool  # whether a jump leads to it


def is_opaque(name: str) -> bool:
    return bool(_OPAQUE.fullmatch(name)) or name in _METHODS_BY_NAME


@lru_cache(maxsize=4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    """By number. Instructions that belong to no line are under None."""
    steps = list(_steps(code))
    assigned = {(x.line, x.value) for x in steps if re.match("(STORE|DELETE)_(?!.*ATTR)", x.op)}
    lines: defaultdict[int | None, Line] = defaultdict(Line)

    def variable(run: Sequence[_Step], line: int | None) -> Variable | None:
        """The one that these steps load, if it holds the same when the line begins."""
        if not run or run[0].op not in _VARIABLES or any(x.op != "LOAD_ATTR" for x in run[1:]):
            return None
        first, *rest = run
        if line is None or first.line != line or (line, first.value) in assigned:
            return None
        return Variable(first.value, first.op == "LOAD_GLOBAL", tuple(x.value for x in rest))

    def touch(step: _Step, owner: Variable | None, name: str) -> None:
        name = ANY_NAME if name == "__dict__" else name
        if is_opaque(name) and name != "format":
            lines[step.line].opaque = f"uses {name}"
        elif name == ANY_NAME and owner is None:
            lines[step.line].opaque = "computes the name of an attribute of what is no variable"
        else:
            is_call = step.op == "LOAD_METHOD" and name != ANY_NAME
            lines[step.line].attributes.setdefault(owner, set()).add(name + CALL * is_call)

    for at, step in enumerate(steps):
        line, before = lines[step.line], _owner(steps, at)
        if step.op == "LOAD_GLOBAL" and step.value in _BY_NAME and (given := _arguments(steps, at)):
            line.accessors.add(step.value)
            name = _text(given[1]) if given[1:] else None
            touch(step, variable(given[0], step.line), name or ANY_NAME)
        elif _GLOBALS.fullmatch(step.op):
            line.globals.add(step.value)
        elif step.op.endswith("DEREF"):
            line.cells.add(step.value)
        elif _ATTRIBUTES.fullmatch(step.op) and step.value in _METHODS_BY_NAME:
            if _is_on_super(steps, at) and code.co_argcount:
                touch(step, Variable(code.co_varnames[0]), ANY_NAME)
            else:  # `object.__setattr__(x, name, value)`, or `x.__setattr__(name, value)`
                for run in (before, (_arguments(steps, at) or [()])[0]):
                    touch(step, variable(run, step.line), ANY_NAME)
        elif _ATTRIBUTES.fullmatch(step.op):
            touch(step, None if "SUPER" in step.op else variable(before, step.line), step.value)
            is_format = step.op == "LOAD_METHOD" and step.value == "format"
            if is_format and _FIELD_ATTRIBUTE.search(_text(before) or "{0.any}"):
                line.opaque = "uses format"
        elif step.op == "IS_OP" and [x.op for x in before] != ["LOAD_CONST"]:
            right = variable(before, step.line)
            left = right and variable(_owner(steps, at - len(before)), step.line)
            line.compared.append((left, right))
        elif step.op == "IMPORT_NAME":
            line.imports.add("." * steps[at - 2].value + step.value)
        elif step.op == "MATCH_CLASS" or step.op in _NAMING:
            line.opaque = f"has the instruction {step.op}"
        is_shared = step.op.endswith(("GLOBAL", "ATTR")) or step.value in code.co_freevars
        if step.op.startswith(("STORE", "DELETE")) and is_shared:
            line.rebound.add(step.value)
    return dict(lines)


def _steps(code: CodeType) -> Iterator[_Step]:
    joins = False
    for each in dis.get_instructions(code):
        line, joins = each.positions and each.positions.lineno, joins or each.is_jump_target
        if each.opname in _IGNORED:
            continue
        if verbs := re.findall("(LOAD|STORE)_FAST", each.opname):  # from 3.13, two may be joined
            for verb, name in zip(verbs, each.argval if verbs[1:] else [each.argval]):
                yield _Step(f"{verb}_FAST", name, 1 if verb == "LOAD" else -1, line, joins)
                joins = False
        else:
            is_call = each.opname == "CALL"  # whose effect Python 3.11 shares with PRECALL
            effect = -1 - each.argval if is_call else dis.stack_effect(each.opcode, each.arg)
            is_method = each.opname == "LOAD_ATTR" and effect == 1  # from Python 3.12
            yield _Step(
                "LOAD_METHOD" if is_method else each.opname, each.argval, effect, line, joins
            )
        joins = False


def _owner(steps: Sequence[_Step], at: int) -> Sequence[_Step]:
    """The step before this one, with those that lead to it if it loads an attribute."""
    start = at - 1
    while start > 0 and steps[start].op == "LOAD_ATTR":
        start -= 1
    return () if any(step.joins for step in steps[start + 1 : at + 1]) else steps[start:at]


def _arguments(steps: Sequence[_Step], callee: int) -> list[Sequence[_Step]] | None:
    """The steps that give each argument, if this step loads a function for a call without jumps."""
    ends = [callee]  # the last step after which the stack held so many arguments
    for at, step in enumerate(steps[callee + 1 :], callee + 1):
        depth = len(ends) - 1
        if step.joins or step.op in _JUMPS:
            return None
        if step.op == "CALL" and step.value == depth:
            return [steps[start + 1 : end + 1] for start, end in pairwise(ends)]
        if depth + step.effect < 1:
            return None
        ends = [*(ends + [at] * step.effect)[: depth + step.effect], at]
    return None


def _text(run: Sequence[_Step]) -> str | None:
    is_text = len(run) == 1 and run[0].op == "LOAD_CONST" and isinstance(run[0].value, str)
    return run[0].value if is_text else None


def _is_on_super(steps: Sequence[_Step], at: int) -> bool:
    """Whether the step is `super().name`, in the form of Python 3.11 or of later ones."""
    call = [(each.op, each.value) for each in steps[at - 2 : at]]
    return "SUPER" in steps[at].op or call == [("LOAD_GLOBAL", "super"), ("CALL", 0)]


# Watching.

_Hook = Callable[[FrameType, str, Any], Any]
_UNKNOWN = object()
_PLAIN_LOOKUPS: Any = object.__getattribute__, ModuleType.__getattribute__


class Ran(NamedTuple):
    """The lines of some code that have run."""

    code: CodeType
    module: str
    numbers: set[int | None]

    def lines(self) -> Iterator[tuple[int | None, Line]]:
        return (each for each in lines_of(self.code).items() if each[0] in self.numbers)


class Reads:
    """All that some runs of a function may have read or written, and perhaps more."""

    def __init__(self) -> None:
        self.ran: dict[int, Ran] = {}  # by the id of the code
        self.names_of: defaultdict[int, set[str]] = defaultdict(set)  # by the id of their owner
        self.anywhere: set[str] = set()  # attributes whose owner could be any object
        self.all_names: set[str] = set()  # of attributes, and of the functions that ran
        # What trusted code has reached by itself, by id.
        self.roots: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.compares = False  # whether it may ask of two tensors or containers if they are one
        self.opaque: str | None = None  # why this is not all

    def touch(self, owner: object, names: Set[str]) -> None:
        self.names_of[id(owner)].update(name.removesuffix(CALL) for name in names)
        if ANY_NAME in names:
            for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
                self.names_of[id(cls)].add(ANY_NAME)

    def include(self, other: "Reads", owners: Collection[int]) -> None:
        """Of the objects whose attributes it names, only `owners` outlasted the other's run."""
        for key, (code, module, numbers) in other.ran.items():
            self.ran.setdefault(key, Ran(code, module, set())).numbers.update(numbers)
        for owner in other.names_of.keys() & owners:
            self.names_of[owner] |= other.names_of[owner]
        self.roots.update(other.roots)
        self.anywhere |= other.anywhere
        self.all_names |= other.all_names


@contextmanager
def watching(reads: Reads) -> Iterator[None]:
    """Trusted code is not watched: it tells the tracer what it depends on."""
    hooks: dict[int, _Hook] = {}

    def on_call(frame: FrameType, event: str, _: object) -> _Hook | None:
        module = frame.f_globals.get("__name__")
        if not _is_watched(module):
            return None
        code = frame.f_code
        if id(code) not in hooks:
            reads.ran[id(code)] = ran = Ran(code, str(module), {None})
            hooks[id(code)] = _line_hook(ran, reads)
        return hooks[id(code)](frame, "line", None)  # type: ignore[no-any-return]

    outer = sys.gettrace()
    with collector_paused():  # or the finalizers of any garbage would count as its own lines
        sys.settrace(on_call)
        try:
            yield
        finally:
            if sys.gettrace() is on_call:
                sys.settrace(outer)
            else:
                reads.opaque = "a debugger interrupted it"
    _gather_names(reads)


@contextmanager
def collector_paused() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@cache
def _is_watched(module: object) -> bool:
    return not (is_trusted(module) or is_numpy(module))


def _line_hook(ran: Ran, reads: Reads) -> _Hook:
    lines, numbers = lines_of(ran.code), ran.numbers

    def on_line(frame: FrameType, event: str, _: object) -> _Hook:
        if event == "line" and (line := lines.get(frame.f_lineno)):
            numbers.add(frame.f_lineno)
            for owner, names in line.attributes.items():
                if owner and (found := _value_of(owner, frame)) is not _UNKNOWN:
                    reads.touch(found, names)
                elif owner:
                    reads.anywhere |= names
            for sides in line.compared:
                values = (_value_of(side, frame) if side else _UNKNOWN for side in sides)
                reads.compares |= not any(map(is_plain, values))
        return on_line

    return on_line


def _value_of(variable: Variable, frame: FrameType) -> object:
    """Only through plain attributes: a property could do anything."""
    scope = frame.f_globals if variable.is_global else frame.f_locals
    value = scope.get(variable.name, frame.f_builtins.get(variable.name))
    for name in variable.path:
        cls = type(value)
        if not cls.__dictoffset__ or cls.__getattribute__ not in _PLAIN_LOOKUPS:
            return _UNKNOWN
        if any(name in vars(base) for base in cls.__mro__):
            return _UNKNOWN
        value = vars(value).get(name, _UNKNOWN)
    return value


def _gather_names(reads: Reads) -> None:
    """A variable that other code rebinds need not hold what it held when a line began."""
    lines = [line for ran in reads.ran.values() for _, line in ran.lines()]
    rebound = {name for line in lines for name in line.rebound}
    reads.all_names.update(ran.code.co_name for ran in reads.ran.values())
    for line in lines:
        for owner, names in line.attributes.items():
            reads.all_names.update(name.removesuffix(CALL) for name in names - {ANY_NAME})
            if owner is None or not rebound.isdisjoint((owner.name, *owner.path)):
                reads.anywhere |= names
    if ANY_NAME in reads.anywhere:
        reads.anywhere.remove(ANY_NAME)
        reads.opaque = "it computes the name of an attribute of an object that it also computes"
