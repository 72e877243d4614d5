"""Every released name keeps its parameters. Running this module adds the new names to the list."""

import inspect
import re
from pathlib import Path

from scripts.write_reference import public_members, public_modules, signature

RELEASED = Path(__file__).with_name("released_api.txt")


def public_api(inherited=False):
    """Each name with its parameter list as text, which is empty for what is not called."""
    api = {}
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in public_modules()
        for name in module.__all__
    }
    classes = set(filter(inspect.isclass, exported.values()))
    for name, member in exported.items():
        api[name] = signature(member)
        if inspect.isclass(member) and name.endswith(member.__name__):
            methods = public_members(member, set() if inherited else classes)
            api |= {f"{name}.{method}": signature(value) for method, value in methods.items()}
    return api


def still_accepts(old, new):
    """Whether only parameters with defaults were added, after the old ones of their sort."""
    if not old:  # it was not to be called
        return True
    if not re.search(r"[( ]\*\w", old):  # further positional arguments may be taken
        new = re.sub(r"(?<=[( ])\*\w+", "*", new)
    sorts = [[part.split(", ") for part in text[1:-1].partition("*")[::2]] for text in (old, new)]
    for before, now in zip(*sorts):
        before, now = list(filter(None, before)), list(filter(None, now))
        kept = [was in (each, each.partition("=")[0]) for was, each in zip(before, now)]
        if sum(kept) < len(before) or not all("=" in each for each in now[len(before) :]):
            return False
    return True


def test_the_check_tells_a_break_from_an_addition():
    assert still_accepts("(a, b=1, *, c=2)", "(a, b=1, d=0, *, c=2, e=3)")
    assert still_accepts("(a, *, c=2)", "(a=0, *more, c=2)")
    for new in ("(b, a=1)", "(a, b=2)", "(a)", "(a, *, b=1)", "(a, b=1, *, c)"):
        assert not still_accepts("(a, b=1)", new)


def test_released_names_and_parameters_are_kept():
    api = public_api(inherited=True)  # a method may move to a base class
    released = dict(line.partition(" ")[::2] for line in RELEASED.read_text().splitlines())
    assert [name for name in released if name not in api] == []
    assert [name for name, old in released.items() if not still_accepts(old, api[name])] == []
    assert public_api().keys() <= released.keys(), "run python -m tests.test_released_api"


if __name__ == "__main__":
    known = RELEASED.read_text().splitlines() if RELEASED.exists() else []
    lines = {line.partition(" ")[0]: line for line in known}
    lines = {name: f"{name} {text}".strip() for name, text in public_api().items()} | lines
    RELEASED.write_text("".join(f"{lines[name]}\n" for name in sorted(lines)))
