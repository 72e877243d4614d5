"""A module as text."""

import textwrap


def outline(title: str, settings: str, children: list[tuple[str, str]]) -> str:
    """`children` holds each child's name and its own outline."""
    if not children:
        return f"{title}({settings})"
    lines = [settings, *_folded(children)] if settings else _folded(children)
    body = textwrap.indent("\n".join(lines), "  ")
    return f"{title}(\n{body}\n)"


def _folded(children: list[tuple[str, str]]) -> list[str]:
    """A line for each child, or for each run of numbered children that read the same."""
    runs: list[tuple[list[str], str]] = []
    for name, text in children:
        if runs and runs[-1][1] == text and name.isdecimal() and runs[-1][0][-1].isdecimal():
            runs[-1][0].append(name)
        else:
            runs.append(([name], text))
    return [
        f"({names[0]}-{names[-1]}): {len(names)} x {text}" if names[1:] else f"({names[0]}): {text}"
        for names, text in runs
    ]
