"""The rows of a JSONL, JSON or CSV file, as people save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from thinkcap.formats.saved_text import decode_saved
from thinkcap.tuning.errors import TuneError

LARGEST_FILE = 64 << 20
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff\x1a]*")

HeaderTest = Callable[[list[str]], bool]


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]  # By `column_key`.
    decimal_comma: bool = False


class _Decimal(float):
    """A JSON number that prints as it was written, so that a choice of 1.50 is asked as 1.50."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def column_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def read_rows(path: Path, header_tests: Sequence[HeaderTest]) -> Iterator[Row]:
    """Each test in turn is shown the column keys of a CSV file's first lines, since a title may stand on top."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise ValueError(f"it is over the limit of {LARGEST_FILE >> 20} MiB; keep a sample of it")
        if data.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise ValueError("it is a workbook or an archive; save it as CSV or JSONL")
        text = decode_saved(data)
    except (OSError, ValueError) as error:
        raise TuneError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text):
        return _json_rows(path, text)
    return _csv_rows(path, text, header_tests)


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, whether on lines of their own, spread over several, or in an array."""
    decoder, at, line = json.JSONDecoder(strict=False, parse_float=_Decimal), 0, 1
    while (gap := _BETWEEN_OBJECTS.match(text, at)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            raise TuneError(f"{path}, line {line}: the entry that begins here is not valid JSON: {cause}") from None
        if not isinstance(value, dict):
            raise TuneError(f"{path}, line {line}: expected an object with a question and an answer")
        yield Row(line, {column_key(name): cell for name, cell in value.items()})
        line += text.count("\n", gap.end(), at)


def _csv_rows(path: Path, text: str, header_tests: Sequence[HeaderTest]) -> Iterator[Row]:
    csv.field_size_limit(LARGEST_FILE)
    lines = io.StringIO(text).readlines()
    above, delimiter, names = _header(path, lines, header_tests)
    reader = csv.reader(lines[above + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = above + reader.line_num + 2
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
        if any(cell.strip() for cell in cells) and [*map(column_key, cells)][: len(names)] != names:
            yield Row(line, dict(zip(names, cells, strict=False)), decimal_comma=delimiter == ";")


def _header(path: Path, lines: list[str], header_tests: Sequence[HeaderTest]) -> tuple[int, str, list[str]]:
    """The delimiter is not guessed: it is the one under which a line names the columns."""
    for is_header, (number, line) in product(header_tests, enumerate(islice(lines, _LINES_ABOVE_HEADER))):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line.rstrip(f"{delimiter}\n")], delimiter=delimiter, skipinitialspace=True))
            if is_header(names := [*map(column_key, cells)]):
                return number, delimiter, names
    first = next(((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()), None)
    if first is None:
        raise TuneError(f"{path} is empty")
    raise TuneError(
        f"{path}, line {first[0]}: {first[1][:80]!r} names no question and answer columns; "
        "add such a header, or name yours with --question-column and --answer-column"
    )
