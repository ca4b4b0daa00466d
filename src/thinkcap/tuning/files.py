"""Writes the files that people open, edit and keep."""

import csv
import hashlib
import io
import re
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

_FORMULA = re.compile(r"(?!-[\d.]+\Z)\s*[=+\-@＝＋－＠]|\t")  # A negative number is no formula.
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_csv(columns: Iterable[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    text = io.StringIO()
    # Quoted, since a spreadsheet set to semicolons would split a message at one. Excel needs the byte order mark.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([columns, *(map(_as_cell, row.values()) for row in rows)])
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _as_cell(value: object) -> object:
    """A spreadsheet does not run text that begins with an apostrophe."""
    if not isinstance(value, str):
        return value
    text = _CONTROL_CODES.sub("\ufffd", value.replace("\r\n", "\n"))
    return f"'{text}" if _FORMULA.match(text) else text


def write_unless_edited(wanted: Path, data: bytes) -> Path:
    """Replaces only a file that is as an earlier run left it. Beside any other, it takes a numbered name."""
    record = wanted.with_name(".written")
    ours = {_digest(data), *(record.read_text("latin-1").split() if record.exists() else ())}
    path, numbers = wanted, count(2)
    while path.exists() and not (path.is_file() and _digest(path.read_bytes()) in ours):
        path = wanted.with_stem(f"{wanted.stem}-{next(numbers)}")
    record.write_text("\n".join(sorted(ours)), "latin-1")
    path.write_bytes(data)
    return path


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
