"""Text from a server, a model or a path, made safe to print: its control codes must not drive the terminal."""

import json
import logging
import re
import sys

_RAW_IN_JSON = re.compile(r"[\x7f-\x9f]")  # JSON escapes only the control codes below a space.


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_json(value: object) -> str:
    return _RAW_IN_JSON.sub(lambda code: f"\\u{ord(code[0]):04x}", json.dumps(value, ensure_ascii=False))


def complain(message: str) -> None:
    """Prints the message on stderr, as one line."""
    print("thinkcap:", *map(printable, message.splitlines()), file=sys.stderr)


class Complaints(logging.Handler):
    """Prints warnings safely, since they may quote a server's error."""

    def emit(self, record: logging.LogRecord) -> None:
        complain(self.format(record))
