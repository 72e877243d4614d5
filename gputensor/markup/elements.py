"""HTML as a tree, so that text is escaped wherever it came from.

Styles are inline, and colours are the page's own or translucent, so a view suits a light page and
a dark one and changes nothing around it.
"""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, tostring

FAINT = "opacity:.7"
RULE = "1px solid rgba(128,128,128,.4)"
MONOSPACE = "font-family:var(--jp-code-font-family,monospace)"


def tag(name: str, *children: Element | str, **attributes: object) -> Element:
    element = Element(name, {k.replace("_", "-"): str(v) for k, v in attributes.items()})
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def card(*children: Element | str) -> str:
    """A whole view."""
    style = (
        f"display:inline-block;max-width:100%;box-sizing:border-box;overflow-x:auto;border:{RULE};"
        "border-radius:6px;padding:8px 12px;font-size:13px;line-height:1.5"
    )
    # Notebooks would typeset what stands between two dollar signs.
    untypeset = {"class": "tex2jax_ignore mathjax_ignore"}
    return tostring(tag("div", *children, style=style, **untypeset), "unicode", method="html")


def heading(title: str, details: str) -> Element:
    return tag("div", tag("b", title), " ", tag("span", details, style=FAINT))


def code(text: str) -> Element:
    style = f"margin:4px 0 0;padding:0;background:none;color:inherit;white-space:pre;{MONOSPACE}"
    return tag("pre", text, style=style)


def folded(summary: Element | str, *children: Element, opened: bool = False) -> Element:
    label = tag("summary", summary, style="cursor:pointer;display:list-item")
    return tag("details", label, *children, **({"open": ""} if opened else {}))


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> Element:
    """The columns after the first `text_columns` hold numbers."""

    def row(name: str, cells: Sequence[str], style: str) -> Element:
        sides = ["left"] * text_columns + ["right"] * len(cells)
        styles = (f"padding:1px 14px 1px 0;text-align:{side};{style}" for side in sides)
        made = (tag(name, cell, style=style) for cell, style in zip(cells, styles))
        return tag("tr", *made, style="background:none")

    head = row("th", header, f"font-weight:normal;border-bottom:{RULE};{FAINT}")
    style = "margin:4px 0;border-collapse:collapse;color:inherit;font-size:inherit"
    return tag("table", head, *(row("td", cells, "") for cells in rows), style=style)
