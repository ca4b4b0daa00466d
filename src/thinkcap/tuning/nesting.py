"""Rows that lie inside a larger JSON object, as in {"data": [...]}."""

from collections.abc import Iterator, Sequence
from typing import Any

from thinkcap.tuning.rows import Row, column_key

_PROMPT_LISTS = ("data", "prompts", "questions", "problems", "queries", "inputs", "instructions", "items", "examples")
_MESSAGE_KEYS = {"role", "content", "from"}


def unnested(row: Row, asking: Sequence[str], answering: Sequence[str], levels: int = 4) -> Iterator[Row]:
    """An object with a list of rows and no question of its own stands for those rows. Each gets its other cells."""
    lists = [key for key, cell in row.cells.items() if isinstance(cell, list) and cell]
    holders = [key for key in lists if _holds_rows(row.cells[key], key in _PROMPT_LISTS and len(lists) == 1)]
    holders = ["data"] if "data" in holders else holders
    if len(holders) != 1 or not levels or _is_question(row, holders[0], asking, answering):
        yield row
        return
    cells = dict(row.cells)
    for number, item in enumerate(cells.pop(holders[0])):
        own = item if isinstance(item, dict) else {"prompt": item}
        inner = Row.of(f"{row.line}, {holders[0]}[{number}]", own.items())
        yield from unnested(
            Row(inner.line, cells | inner.cells, row.names | inner.names), asking, answering, levels - 1
        )


def _is_question(row: Row, holder: str, asking: Sequence[str], answering: Sequence[str]) -> bool:
    """An instruction with no answer is for the rows in the list, if they have questions."""
    first, own = row.cells[holder][0], row.cells.keys() - {holder}
    inner = [*map(column_key, first)] if isinstance(first, dict) else ["prompt"] * ("instruction" in own)
    asked = next((key for key in asking if key in own or (key in inner and own.isdisjoint(answering))), None)
    return asked in own


def _holds_rows(items: list[Any], may_hold_prompts: bool) -> bool:
    if isinstance(items[0], dict):
        return not items[0].keys() & _MESSAGE_KEYS or "question" in items[0]
    return may_hold_prompts
