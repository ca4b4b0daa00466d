"""The rows of a JSONL, JSON, CSV or plain text file, as people save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from thinkcap.formats.saved_text import decode_saved, detect_encoding
from thinkcap.tuning.errors import TuneError

LARGEST_FILE = 64 << 20
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff\x1a]*")
_TABLE_HEADER = re.compile(r'[\w "-]*(?:[,;|](?! )[\w "-]*)+|.*\S\t.*')
_PROMPT_LISTS = ("data", "prompts", "questions", "problems", "queries", "inputs", "instructions", "items", "examples")
_MESSAGE_KEYS = {"role", "content", "from"}


class Row(NamedTuple):
    line: int | str  # Inside a larger object it has the path too, as in "1, data[3]".
    cells: dict[str, Any]  # The keys are made by `column_key`.
    names: dict[str, str]  # This maps each key to the column's name as the file spells it.
    decimal_comma: bool = False

    @classmethod
    def of(cls, line: int | str, cells: Iterable[tuple[str, Any]], decimal_comma: bool = False) -> "Row":
        row = cls(line, {}, {}, decimal_comma)
        for number, (name, cell) in enumerate(cells, 1):
            if not (key := column_key(name)) or key in row.cells:
                key, name = f"#{number}", f"{name} (column {number})"
            row.cells[key], row.names[key] = cell, name.strip()
        return row


class _Decimal(float):
    """A JSON number that prints as it was written, so that a choice of 1.50 is asked as 1.50."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


@lru_cache
def column_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell in (None, [], {})


def read_text(path: Path, encoding: str | None, tell: Callable[[str], object]) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise ValueError(f"it is over the limit of {LARGEST_FILE >> 20} MiB; keep a sample of it")
        if data.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise ValueError("it is a workbook or an archive; save it as CSV or JSONL")
    except (OSError, ValueError) as error:
        raise TuneError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not encoding and not (encoding := detect_encoding(data)).lower().startswith(("utf", "ascii")):
        tell(f"{path} is read as {encoding}. If that is wrong, name its encoding with --encoding.")
    try:
        return decode_saved(data, encoding)
    except ValueError as error:
        raise TuneError(f"cannot read {path}: {error}; name its encoding with --encoding") from None


def read_rows(
    path: Path, text: str, asking: Sequence[str], answering: Sequence[str], tell: Callable[[str], object]
) -> Iterator[Row]:
    """`asking` and `answering` are the keys by which a table's header is known."""
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\{|\[[\s\[]*["{])', text):
        return _json_rows(path, text)
    csv.field_size_limit(LARGEST_FILE)
    lines = io.StringIO(text).readlines()
    is_table = path.suffix.lower() in (".csv", ".tsv") or len(asking) == 1 or len(answering) == 1
    if header := _header(lines, asking, answering, is_table):
        if any(map(str.strip, lines[: header[0] - 1])):
            tell(f"Line {header[0]} of {path} is taken as its header, and what is above it is left out.")
        return _table_rows(path, lines, *header)
    filled = ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    number, first = next(filled, (0, ""))
    if not first:
        raise TuneError(f"{path} is empty")
    if is_table or _TABLE_HEADER.fullmatch(first[:1000]):
        raise TuneError(
            f"{path}, line {number}: {first[:80]!r} names no question and answer columns; add such a header, name "
            "yours with --question-column and --answer-column, or save a plain list of prompts as .txt"
        )
    return (Row.of(number, [("prompt", line)]) for number, line in [(number, first), *filled])


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects or prompts one after another, whether on lines of their own, spread over several, or in an array."""
    decoder, at, line, depth = json.JSONDecoder(strict=False, parse_float=_Decimal), 0, 1, 0
    while (gap := _BETWEEN_OBJECTS.match(text, at)) and gap.end() < len(text):
        line += gap[0].count("\n")
        depth += gap[0].count("[") - gap[0].count("]")
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            raise TuneError(f"{path}, line {line}: the entry that begins here is not valid JSON: {cause}") from None
        # Strings in an inner array, or in one array after another, could as well be questions and their answers.
        if isinstance(value, str) and depth <= 1 and "]" not in gap[0]:
            value = {"prompt": value}
        if not isinstance(value, dict):
            raise TuneError(f"{path}, line {line}: expected an object with a question and an answer, or a prompt")
        yield Row.of(line, value.items())
        line += text.count("\n", gap.end(), at)


def _header(
    lines: list[str], asking: Sequence[str], answering: Sequence[str], is_table: bool
) -> tuple[int, str, list[str]] | None:
    """The delimiter is not guessed: it is the one under which a line names the columns. A title may stand on top."""
    top = lines[:_LINES_ABOVE_HEADER]
    for needs_answer, (number, line), delimiter in product((True, False), enumerate(top, 1), _DELIMITERS):
        names = next(csv.reader([line.rstrip(f"{delimiter}\n")], delimiter=delimiter, skipinitialspace=True))
        keys = {*map(column_key, names)}
        if keys.isdisjoint(asking) or (needs_answer and keys.isdisjoint(answering)):
            continue
        # In plain text, a prompt such as "Goal?" or "Define: word, sentence" holds a column's name too.
        is_prose = len(names) == 1 or f"{delimiter} " in line
        below = [delimiter in each for each in lines[number : number + _LINES_ABOVE_HEADER] if each.strip()]
        is_first_word = len(names) == 1 and not any(map(str.strip, top[: number - 1]))
        fits = 2 * sum(below) > len(below) if needs_answer else is_first_word
        if is_table or not is_prose or (fits and re.fullmatch(r"[\w -]*", "".join(names))):
            return number, delimiter, names
    return None


def _table_rows(path: Path, lines: list[str], header_line: int, delimiter: str, names: list[str]) -> Iterator[Row]:
    body, keys = lines[header_line:], [*map(column_key, names)]
    if len(names) == 1 and path.suffix.lower() != ".csv":
        delimiter = "\t"  # One column shows no delimiter, and its prompts hold commas.
    quote = None if delimiter == "\t" and _has_bare_quotes(body, len(names)) else '"'
    reader = csv.reader(body, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise TuneError(f"{path}, line {line}: a quote is unclosed or misplaced ({error})") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(names) :]):
            raise TuneError(
                f"{path}, line {line}: {len(cells)} cells under {len(names)} columns; "
                f"put text that holds {delimiter!r} in double quotes"
            )
        # Files that were joined repeat their header.
        is_header = [*map(column_key, cells)][: len(names)] == keys and (len(names) > 1 or cells == names)
        if any(map(str.strip, cells)) and not is_header:
            yield Row.of(line, zip(names, cells, strict=False), decimal_comma=delimiter == ";")


def _has_bare_quotes(lines: list[str], columns: int) -> bool:
    """Spreadsheets quote the cells of a TSV file as in CSV, but most programs leave a quote as it is."""
    try:
        records = sum(1 for _ in csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # If every line is a whole row, a cell that spans lines comes from two quotes that only seem to be a pair.
    return records < len(lines) and all(0 < line.count("\t") == columns - 1 for line in lines if line.strip())


def unnested(row: Row, asking: Sequence[str], answering: Sequence[str], levels: int = 4) -> Iterator[Row]:
    """An object such as {"data": [...]} with no question of its own stands for its rows, which get its other cells."""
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
