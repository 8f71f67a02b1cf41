"""HTML elements. Text is escaped as they are built, so no name can become markup."""

import html
from collections.abc import Iterable, Sequence

from armc.core.words import printable


class Markup(str):
    """Text that is escaped already."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    opening = "".join(f' {key.strip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Markup) else html.escape(printable(str(child))) for child in children)
    return Markup(f"<{name}{opening}>{inner}</{name}>")


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("tr", *(tag("th", title) for title in titles))
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return tag("div", tag("table", head, *body), class_="scroll")


def section(title: str, *children: object) -> Markup:
    return tag("section", tag("h2", title), *children)


def paragraphs(sentences: Iterable[str], **attributes: object) -> list[Markup]:
    return [tag("p", sentence, **attributes) for sentence in sentences]


def bar(share: float) -> Markup:
    return tag("span", class_="bar", style=f"width:{240 * min(max(share, 0), 1):.0f}px")
