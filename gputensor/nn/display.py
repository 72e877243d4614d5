"""Modules as text, and as HTML for a notebook."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Protocol
from xml.etree.ElementTree import Element

from gputensor.markup.elements import FAINT, RULE, card, folded, heading, tag
from gputensor.markup.units import size_text
from gputensor.tensors import FloatTensor


def outline(title: str, settings: str, children: list[tuple[str, str]]) -> str:
    """`children` holds each child's name and its own outline."""
    if not children:
        return f"{title}({settings})"
    lines = [settings] if settings else []
    # Numbered children in a row that read the same are shown once.
    for _, run in groupby(children, lambda child: child[1] if child[0].isdecimal() else child):
        (first, *others), (text, *_) = zip(*run)
        label = f"({first}-{others[-1]}): {len(others) + 1} x" if others else f"({first}):"
        lines.append(f"{label} {text}")
    body = textwrap.indent("\n".join(lines), "  ")
    return f"{title}(\n{body}\n)"


_OPEN_LEVELS = 2


class Shown(Protocol):
    """What the HTML needs of a module."""

    training: bool

    def parameters(self) -> Iterable[FloatTensor]: ...
    def named_parameters(self, *, recurse: bool) -> Iterable[tuple[str, FloatTensor]]: ...
    def _children(self) -> Sequence[tuple[str, Shown]]: ...
    def extra_repr(self) -> str: ...


def module_html(module: Shown) -> str:
    parameters = list(module.parameters())
    total = sum(p.numel() for p in parameters)
    trained = sum(p.numel() for p in parameters if p.requires_grad)
    details = [
        f"{total:,} parameters" + (f", {trained:,} trained" if trained < total else ""),
        size_text(sum(p.numel() * p.dtype.size_in_bytes for p in parameters)),
        *dict.fromkeys(f"{p.dtype} on {p.device}" for p in parameters),
        "training" if module.training else "eval",
    ]
    title = heading(_label(module), " · ".join(details))
    return card(title, *_contents(module, 0))


def _contents(module: Shown, level: int) -> list[Element]:
    rows = [
        _row(name, f"{p.shape}{'' if p.requires_grad else ', frozen'}", f"{p.numel():,}")
        for name, p in module.named_parameters(recurse=False)
    ]
    for _, group in groupby(module._children(), key=_likeness):
        names, alike = zip(*group)
        count, child = f"{sum(p.numel() for p in alike[0].parameters()):,}", alike[0]
        if names[1:]:
            row = _row(f"{names[0]}-{names[-1]}", _label(child), f"{len(names)} × {count}")
        else:
            row = _row(names[0], _label(child), count)
        if inner := _contents(child, level + 1):
            style = f"margin-left:4px;padding-left:14px;border-left:{RULE}"
            opened = level < _OPEN_LEVELS and bool(child._children())
            row = folded(row, tag("div", *inner, style=style), opened=opened)
        rows.append(row)
    return [
        row if row.tag == "details" else tag("div", row, style="padding-left:1.06em")
        for row in rows
    ]


def _likeness(named: tuple[str, Shown]) -> object:
    """Numbered children in a row that would read the same are shown once."""
    name, child = named
    if not name.isdecimal():
        return name
    return repr(child), [(p.shape, p.requires_grad) for p in child.parameters()]


def _label(module: Shown) -> str:
    settings = module.extra_repr()
    return type(module).__name__ + (f"({settings})" if settings else "")


def _row(name: str, what: str, count: str) -> Element:
    figure = tag("span", "" if count == "0" else count, style="float:right;margin-left:24px")
    return tag("span", figure, name, " ", tag("span", what, style=FAINT))
