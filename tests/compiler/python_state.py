"""Random functions that read Python state, run eagerly and compiled while that state changes.

    python -m tests.compiler.python_state FIRST_SEED COUNT

A number lies in a chain of boxes. Each box has a way to be made, ways to be read and ways to be
written, as templates in which B is the box and V what it holds.
"""

import random
import re
import sys
import textwrap
import warnings
from typing import NamedTuple

import gputensor as gt

PRELUDE = """
import argparse, collections, contextlib, contextvars, copy, dataclasses, enum, functools
import itertools, math, operator, random, sys, threading, types, weakref
import numpy as np
import gputensor as gt

KEY, NAME = "k", "item"
fetch, peek = getattr, object.__getattribute__

class Plain:
    def __init__(self, item): self.item = item
    def get(self): return self.item
    @property
    def shown(self): return self.item
    def __add__(self, _): return self.item
    def __neg__(self): return self.item
    def __getitem__(self, _): return self.item
    def __call__(self): return self.item
    def __iter__(self): yield self.item
    def __enter__(self): return self.item
    def __exit__(self, *_): pass
class Derived(Plain):
    def get(self): return super().get()
class Slots:
    __slots__ = ("item",)
    def __init__(self, item): self.item = item
class Hidden:
    def __init__(self, item): self.__dict__["store"] = {"item": item}
    def __getattr__(self, name):
        if name in self.store: return self.store[name]
        raise AttributeError(name)
class Watched(Plain):
    def __getattribute__(self, name): return super().__getattribute__(name)
class Layer(gt.nn.Module):
    def __init__(self, item): self.cell = Plain(item)
    def forward(self): return self.cell.item
@dataclasses.dataclass
class Data:
    item: object
Pair = collections.namedtuple("Pair", "first second")

def in_class(item): return type("Holder", (), {"item": item, "get": classmethod(lambda c: c.item)})
def in_base(item): return type("Child", (in_class(staticmethod(item)),), {})()
def in_function(item):
    def helper(): return helper.item
    helper.item = item
    return helper
def in_cell(item):
    def get(): return item
    return get
def in_default(item): return lambda found=item: found
def in_keyword(item): return lambda *, found=item: found
def in_globals(item): return eval("lambda: item", {"item": item})
def in_operator(item): return eval("type('Op', (), {'__add__': lambda *_: item})()", {"item": item})
def in_module(item): module = types.ModuleType("made"); module.item = item; return module
def in_local(item): local = threading.local(); local.item = item; return local
def in_context(item): variable = contextvars.ContextVar("v"); variable.set(item); return variable
def in_enum(item): member = enum.Enum("Mode", "A").A; member.item = item; return member
def in_cache(item):
    cached = functools.lru_cache(lambda: cached.item)
    cached.item = item
    return cached
def in_generator(item):
    cell = [item]
    return (cell[0] for _ in itertools.count()), cell
def weakly(item): strong = Plain(item); return weakref.ref(strong), strong
def reorder(table, item): table["z"] = item; table["a"] = table.pop("a")
def rotate(table, item): first = next(iter(table)); table[first] = item; table.move_to_end(first)
def matched(box):
    match box:
        case Data(item=found): return found
def entered(box):
    with box as found: return found
def by_name(box, name): return getattr(box, name)
"""

_ATTRIBUTE = [
    "B.item",
    "getattr(B, 'item')",
    "getattr(B, NAME)",
    "getattr(B, 'it' + NAME[2:], None)",
    "by_name(B, NAME)",
    "fetch(B, NAME)",
    "operator.attrgetter('item')(B)",
    "next(map(getattr, [B], [NAME]))",
    "(lambda b: b.item)(B)",
    "[b.item for b in [B]][0]",
    "(B if KEY else None).item",
]
_IN_DICT = [*_ATTRIBUTE, "vars(B)['item']", "B.__dict__[NAME]", "peek(B, NAME)"]
_SET = ["B.item = V"]
_METHODS = ["B.get()", "B.shown", "(B + 1)", "(-B)", "B[3]", "B()", "[*B][0]", "entered(B)"]
_KEYED = ["B['k']", "B[KEY]", "B.get(KEY)", "[*B.values()][0]", "dict(B)[KEY]"]
_LISTED = ["B[-1]", "[*B][-1]", "next(reversed(B))", "operator.getitem(B, -1)", "B.__getitem__(-1)"]

BOXES = [
    ("Plain(V)", [*_IN_DICT, *_METHODS, "copy.copy(B).item"], [*_SET, "B.__dict__ = {NAME: V}"]),
    ("Derived(V)", [*_METHODS, "Plain.get(B)"], _SET),
    ("Watched(V)", [*_ATTRIBUTE, *_METHODS], _SET),
    ("Slots(V)", [*_ATTRIBUTE, "Slots.item.__get__(B)"], _SET),
    ("Hidden(V)", _ATTRIBUTE, ["B.store['item'] = V"]),
    ("Data(V)", [*_IN_DICT, "matched(B)", "dataclasses.replace(B).item"], _SET),
    ("argparse.Namespace(item=V)", _IN_DICT, _SET),
    ("types.SimpleNamespace(item=V)", _IN_DICT, _SET),
    ("Layer(V)", ["B()", "B.forward()"], ["B.cell.item = V", "B.forward = in_cell(V)"]),
    ("in_class(V)", [*_ATTRIBUTE, "B.get()"], _SET),
    ("in_class([V])", ["B().item[0]", "by_name(B(), NAME)[0]"], ["B.item = [V]"]),
    (
        "in_base(V)",
        _ATTRIBUTE,
        [*_SET, "type(B).item = staticmethod(V)", "type(B).__base__.item = staticmethod(V)"],
    ),
    ("in_function(V)", [*_ATTRIBUTE, "B()", "types.MethodType(B, 1).item"], _SET),
    (
        "in_cell(V)",
        ["B()", "B.__closure__[0].cell_contents"],
        ["B.__closure__[0].cell_contents = V"],
    ),
    ("in_default(V)", ["B()", "B.__defaults__[0]"], ["B.__defaults__ = (V,)"]),
    ("in_keyword(V)", ["B()"], ["B.__kwdefaults__['found'] = V"]),
    ("in_globals(V)", ["B()", "B.__globals__[NAME]"], ["B.__globals__[NAME] = V"]),
    ("in_operator(V)", ["(B + 1)", "sum([1], B)"], ["B.__add__.__globals__[NAME] = V"]),
    ("in_module(V)", _ATTRIBUTE, _SET),
    ("in_local(V)", _ATTRIBUTE, _SET),
    ("in_enum(V)", ["B.item", "type(B).A.item", "type(B)(1).item"], _SET),
    ("in_context(V)", ["B.get()"], ["B.set(V)"]),
    ("in_cache(V)", ["B()"], [*_SET, "B.item = V; B.cache_clear()"]),
    ("in_generator(V)", ["next(B[0])"], ["B[1][0] = V"]),
    ("weakly(V)", ["B[0]().item"], ["B[1].item = V"]),
    ("functools.partial(lambda item: item, item=V)", ["B()"], ["B.keywords[NAME] = V"]),
    ("{'k': V}", [*_KEYED, "{**B}[KEY]"], ["B['k'] = V"]),
    ("{'k': V}.get", ["B(KEY)"], ["B.__self__['k'] = V"]),
    ("collections.UserDict(k=V)", _KEYED, ["B['k'] = V"]),
    ("collections.ChainMap({}, {'k': V})", _KEYED, ["B['k'] = V", "B.maps[1]['k'] = V"]),
    (
        "collections.defaultdict(in_cell(V))",
        ["B[KEY]"],
        ["B.clear(); B.default_factory = in_cell(V)"],
    ),
    ("{'a': V}", ["[*B.values()][0]"], ["reorder(B, V)"]),
    ("collections.OrderedDict.fromkeys('ab', V)", ["next(iter(B.values()))"], ["rotate(B, V)"]),
    ("[V]", _LISTED, ["B[-1] = V", "B.append(V)"]),
    ("[0.5] * 2000 + [V]", _LISTED, ["B[-1] = V"]),
    ("collections.deque([V], 2)", _LISTED, ["B.append(V)"]),
    ("Pair(0, [V])", ["B.second[0]", "B._asdict()['second'][0]"], ["B[1][0] = V"]),
]
# These hold only a number.
LAST_BOXES = [
    ("np.array([V])", ["float(B[0])", "float(np.sum(B))", "B.item()"], ["B[0] = V"]),
    ("np.full(2**18, V)", ["float(B[-1])"], ["B[-1] = V"]),
    ("np.full(2, V)[:1]", ["float(B.base[1])"], ["B.base[1] = V"]),
    ("gt.tensor(V)", ["B"], ["B.fill_(V)"]),
    ("{V}", ["max(B)"], ["B.clear(); B.add(V)"]),
    ("bytearray([int(V)])", ["B[0]"], ["B[0] = int(V)"]),
    ("Data(V)", ["dataclasses.asdict(B)['item']", "float('{0.item}'.format(B))"], _SET),
    ("Data(V)", ["float(B == Data(2.0))", "len(repr(B))"], _SET),
    ("types.SimpleNamespace(item=V)", ["float(B == types.SimpleNamespace(item=2.0))"], _SET),
    ("Plain(V)", ["float(hasattr(B, 'late'))"], ["B.late = V", "vars(B).pop('late', 0)"]),
    ("Plain(V)", ["float(isinstance(B, Derived))"], ["B.__class__ = Derived"]),
    ("random.Random(V)", ["float(B.random() < 0.2)"], ["B.seed(V)"]),
    ("np.random.default_rng(int(V))", ["float(B.random() < 0.2)"], ["B.random()"]),
    ("itertools.cycle([V] * 4 + [7.0])", ["next(B)"], ["next(B)"]),
]

# Statements that use the value R. One in `if` runs only for some states.
USES = [
    "x = x * 3 + R",
    "x = x * 3 + (lambda: R)()",
    "x = sum((R for _ in range(2)), x)",
    "if flags['on']:\n    x = x * 3 + R",
    "x = x * 3 + (R if flags['on'] else 1)",
    "with gt.no_grad():\n    x = x * 3 + (\n        R\n    )",
    "x = x + gt.grad(lambda w: w * R)(x)",
    "x = gt.checkpoint(lambda y: y * 3 + R, x)",
]
EFFECTS = [
    "tally.calls += 1",
    "tally.log.append(len(tally.log))",
    "tally.calls += 1\nx = x + tally.calls // 5",
    "tally.calls = min(tally.calls + 1, 3)\nx = x + tally.calls",
    "tally.seen = True",
    "flags['on'] = False",
    "if flags['on']:\n    tally.calls += 1",
    "global turn\nturn = (turn + 1) % 4\nx = x + (turn == 3)",
    "setattr(tally, 'se' + 'en'[:9], True)",
]
CHANGES = ["flags['on'] = not flags['on']", "tally.seen = False", "tally.calls = 0"]


class Program(NamedTuple):
    source: str
    changes: list[list[str]]  # the statements that come before each call


def _filled(template, box="", value=""):
    return re.sub(r"\b[BV]\b", lambda name: box if name[0] == "B" else value, template)


def _made(chain, number):
    for make, _, _ in reversed(chain):
        number = _filled(make, value=number)
    return number


def _read(rng, chain, root):
    for _, reads, _ in chain:
        root = _filled(rng.choice(reads), root)
    return root


def program(seed):
    rng = random.Random(seed)
    chains = []
    for _ in range(rng.choice([1, 1, 2])):
        boxes = rng.choices(BOXES, k=rng.choice([0, 1, 1, 2, 3]))
        chains.append(boxes + rng.choices(LAST_BOXES, k=rng.random() < 0.3))
    body = [rng.choice(USES).replace("R", _read(rng, c, f"r{n}")) for n, c in enumerate(chains)]
    body += rng.choices(EFFECTS, k=rng.random() < 0.3)
    lines = [
        "flags, tally, turn = {'on': True}, Plain(0), 0",
        "tally.calls, tally.log, tally.seen = 0, [], False",
        *(f"r{n} = {_made(chain, '1.0')}" for n, chain in enumerate(chains)),
        "def function(x):",
        textwrap.indent("\n".join([*body, "return x"]), "    "),
    ]

    def change():
        number = rng.randrange(len(chains))
        chain, root = chains[number], f"r{number}"
        depth, value = rng.randrange(-1, len(chain)), str(rng.choice([2.0, 3.0, 10.0, 11.0]))
        if depth < 0:
            return f"{root} = {_made(chain, value)}"
        for _, reads, _ in chain[:depth]:
            root = _filled(reads[0], root)
        write = _filled(rng.choice(chain[depth][2]), "box", _made(chain[depth + 1 :], value))
        return f"box = {root}; {write}"

    def changes():
        return [rng.choice([change(), change(), rng.choice(CHANGES)])] * (rng.random() < 0.3)

    return Program("\n".join(lines), [[], [], [], *(changes() for _ in range(17))])


_PRELUDE = compile(PRELUDE, "<prelude>", "exec")


def history(generated, wrap):
    """Each call's result, and what the function has done to its tallies by then."""
    scope = {"__name__": __name__}
    exec(_PRELUDE, scope)
    exec(generated.source, scope)
    function, tally, seen = wrap(scope["function"]), scope["tally"], []
    for statements in generated.changes:
        exec("\n".join(statements), scope)
        result = function(gt.ones(())).item()
        seen.append((result, tally.calls, len(tally.log), tally.seen, scope["flags"]["on"]))
    return seen


def check(seed):
    """Gives the number of calls that were replayed without their Python."""
    generated, traces = program(seed), []

    def counted(function):
        compiled = gt.compile(function)
        trace = compiled._trace
        compiled._trace = lambda *a, **k: traces.append(None) or trace(*a, **k)
        return compiled

    with warnings.catch_warnings(), gt.Device("cpu"):
        warnings.filterwarnings("ignore", "gt.compile")
        eager, compiled = history(generated, lambda f: f), history(generated, counted)
    assert compiled == eager, f"seed {seed}:\n{generated.source}\n{generated.changes}"
    return len(eager) - len(traces)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    replays = [check(seed) for seed in range(first, first + count)]
    print(
        f"{count} programs agree; {sum(map(bool, replays))} replayed, {sum(replays)} times in all"
    )
