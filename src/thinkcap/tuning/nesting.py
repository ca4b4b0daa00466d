"""Rows that lie inside a larger JSON object, as in {"data": [...]}."""

from collections.abc import Iterator, Sequence
from typing import Any

from thinkcap.tuning.rows import Row

_PROMPT_LISTS = ("data", "prompts", "questions", "problems", "queries", "inputs", "instructions", "items", "examples")
_MESSAGE_KEYS = {"role", "content", "from"}


def unnested(row: Row, asking: Sequence[str], levels: int = 4) -> Iterator[Row]:
    """An object with a list of rows and no question of its own stands for those rows. Each gets its other cells."""
    lists = [key for key, cell in row.cells.items() if isinstance(cell, list) and cell]
    holders = [key for key in lists if _holds_rows(row.cells[key], key in _PROMPT_LISTS and len(lists) == 1)]
    holders = ["data"] if "data" in holders else holders
    if len(holders) != 1 or not levels or any(key in row.cells for key in asking if key != holders[0]):
        yield row
        return
    cells = dict(row.cells)
    for number, item in enumerate(cells.pop(holders[0])):
        own = item if isinstance(item, dict) else {"prompt": item}
        inner = Row.of(f"{row.line}, {holders[0]}[{number}]", own.items())
        yield from unnested(Row(inner.line, cells | inner.cells, row.names | inner.names), asking, levels - 1)


def _holds_rows(items: list[Any], may_hold_prompts: bool) -> bool:
    if isinstance(items[0], dict):
        return not items[0].keys() & _MESSAGE_KEYS or "question" in items[0]
    return may_hold_prompts
