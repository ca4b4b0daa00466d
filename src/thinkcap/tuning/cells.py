"""A row's cells as they are used up, so that those that are left out can be named."""

import ast
import json
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from thinkcap.tuning.rows import Row, is_blank

_LONGEST_LITERAL = 100_000  # Python's parser takes far more memory than the text.


class Cells(dict[str, Any]):
    def __init__(self, row: Row) -> None:
        super().__init__(row.cells)
        self._names = row.names

    def find(self, keys: Iterable[str]) -> str | None:
        """Returns the first of these columns that is unused and holds something."""
        return next((key for key in keys if not is_blank(self.get(key))), None)

    def unused(self) -> list[str]:
        return [key for key, cell in self.items() if not is_blank(cell)]

    def named(self, keys: Iterable[str]) -> str:
        """Lists these columns as the file spells them."""
        return ", ".join(repr(self._names[key][:80]) for key in keys)


def as_text(cell: Any) -> str:
    """Writes a cell as the model is shown it. A list of texts becomes paragraphs."""
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return "\n\n".join(cell).strip()
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, dict | list) else str(cell).strip()


def structure_in(cell: Any) -> Any:
    """The list or object that a table holds as text, in JSON or as pandas writes it. Any other cell is unchanged."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")) or len(cell) > _LONGEST_LITERAL:
        return cell
    for parse in (json.loads, lambda text: json.loads(json.dumps(ast.literal_eval(text)))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of a backslash that it does not know.
            return parse(cell.strip())
    return cell
