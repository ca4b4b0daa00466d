"""The Markdown pages, with their code blocks, links and anchors."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted(str(each.relative_to(ROOT)) for each in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")))


class Block(NamedTuple):
    """Its fence may say what it `needs` that the tests lack, or the `file` that a reader saves it as."""

    language: str
    text: str
    line: int
    needs: str | None = None
    file: str | None = None


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page):
    for token in _tokens(page):
        if token.type == "fence":
            language, *marks = token.info.split() or ["text"]
            yield Block(language, token.content, token.map[0] + 1, **dict(mark.split("=") for mark in marks))


def links(page):
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [each.attrs.get("href") or each.attrs["src"] for each in inline if each.type in ("link_open", "image")]


def anchors(page):
    """As GitHub spells them."""
    tokens = _tokens(page)
    headings = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
