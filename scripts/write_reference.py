"""Writes docs/reference.md from the signatures and docstrings. A test checks that it is current."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import gputensor as gt
from gputensor.compiler import Compiled, Explanation
from gputensor.compiler.profile import Profile, ProfileRow
from gputensor.core.device import MemoryStats
from gputensor.core.layout import Layout
from gputensor.core.tensor import Node, Storage
from gputensor.tensors.dry_runs import DryRunReport
from gputensor.tensors.reducing import Ranked

PATH = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
HEADER = """\
# Reference

Every public name, with the first paragraph of its docstring; `help()` has the rest. What is not
listed here is free to change. `python scripts/write_reference.py` writes this page.
"""

# Types for annotations and isinstance. Their constructors are not public.
NEVER_CALLED = {
    *(gt.Tensor, gt.FloatTensor, gt.IntTensor, gt.BoolTensor, gt.DType),
    *(gt.optim.Schedule, gt.models.LanguageModel, gt.models.Context),
    *(gt.models.Config, gt.train.Stopped, gt.distributions.Distribution),
    *(gt.models.Tokenizer, gt.data.OrderedBatches),
    *(gt.symbolic.Tensor, gt.symbolic.Builder, gt.symbolic.Hook),
}
RETURNED = (
    *(Compiled, Explanation, DryRunReport, Profile, ProfileRow),
    *(MemoryStats, Node, Storage, Layout, Ranked),
)


def public_modules(module: ModuleType = gt) -> Iterator[ModuleType]:
    yield module
    for name in module.__all__:
        if inspect.ismodule(member := getattr(module, name)):
            yield from public_modules(member)


def public_members(cls: type, documented: set[type]) -> dict[str, Any]:
    """Methods and properties, but for those that the class inherits from a documented one."""
    parents = [base for base in cls.__mro__[1:] if base in documented]
    members = {
        name: inspect.getattr_static(cls, name)
        for base in cls.__mro__
        if base.__module__.startswith("gputensor")
        for name in vars(base)
        if not name.startswith("_") and not any(hasattr(parent, name) for parent in parents)
    }
    return {
        name: getattr(member, "__func__", member)
        for name, member in sorted(members.items())
        if isinstance(member, property | staticmethod | classmethod) or inspect.isfunction(member)
    }


def signature(member: Any) -> str:
    if inspect.isclass(member):
        if member in NEVER_CALLED:
            return ""
        made_by = [getattr(member, name) for name in ("__init__", "__new__")]
        member = next(filter(inspect.isfunction, made_by), None)
    if not inspect.isfunction(member):
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name not in ("self", "cls") and not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def row(name: str, member: Any, shown: str | None = None) -> str:
    doc = member.__doc__ if inspect.isclass(member) else inspect.getdoc(member)
    if not doc:
        raise ValueError(f"{name} has no docstring")
    summary = re.sub(r"\s+", " ", doc.strip().split("\n\n")[0]).replace("|", r"\|")
    return f"| `{name}{signature(member) if shown is None else shown}` | {summary} |"


def table(title: str, rows: list[str]) -> str:
    return f"\n{title}\n\n| Name | Meaning |\n|---|---|\n" + "\n".join(rows) + "\n"


def reference() -> str:
    exported = {
        module: {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        for module in public_modules()
    }
    everything = [member for members in exported.values() for member in members.values()]
    documented = set(filter(inspect.isclass, everything))
    text = HEADER
    for module, members in exported.items():
        callables = {name: member for name, member in members.items() if callable(member)}
        rows = [row(*each) for each in callables.items()]
        text += table(f"## {module.__name__.replace('gputensor', 'gt')}", rows)
        if others := [f"`{name}`" for name in members if name not in callables]:
            text += f"\nAlso: {', '.join(others)}.\n"
        for name, cls in callables.items():
            own_name = inspect.isclass(cls) and cls.__name__ == name
            if own_name and (methods := public_members(cls, documented)):
                text += table(f"### {name}", [row(*method) for method in methods.items()])
    rows = []
    for cls in RETURNED:
        rows.append(row(cls.__name__, cls, ""))
        rows += [row(f"{cls.__name__}.{n}", m) for n, m in public_members(cls, documented).items()]
    return text + table("## Objects that are returned, not imported", rows)


if __name__ == "__main__":
    PATH.write_text(reference(), encoding="utf-8")
