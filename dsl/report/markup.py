"""HTML and SVG elements. Whatever isn't already Markup is escaped, so users' names stay text."""

from __future__ import annotations

import html
from collections.abc import Iterable


class Markup(str):
    __slots__ = ()


Content = str | int | None | Iterable["Content"]


def tag(name: str, /, *children: Content, **attributes: str | float) -> Markup:
    """In an attribute's name, a last underscore is dropped and the others are hyphens."""
    written = "".join(f' {key.rstrip("_").replace("_", "-")}="{_value(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{written}>{_joined(children)}</{name}>")


def svg(width: float, height: float, label: str, *children: Content) -> Markup:
    return tag("svg", children, viewBox=f"0 0 {width:g} {height:g}", width=width, role="img", aria_label=label)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: max(length - 1, 0)] + "…"


def _value(value: str | float) -> str:
    return html.escape(value) if isinstance(value, str) else f"{round(value, 1):g}"


def _joined(content: Content) -> str:
    if content is None or isinstance(content, Markup):
        return content or ""
    return html.escape(str(content)) if isinstance(content, str | int) else "".join(map(_joined, content))
