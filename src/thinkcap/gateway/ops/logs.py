"""The gateway's log: one JSON object to a line, with no prompt, reply, query or key in it."""

import json
import logging
import re
import traceback
from datetime import datetime, timezone

from thinkcap.chat.request import Json
from thinkcap.core import ModelError, ThinkcapError

log = logging.getLogger("thinkcap")
_requests = logging.getLogger("thinkcap.requests")
# A colon, a semicolon, a bracket, a quotation mark that opens, or a new line.
_QUOTING = re.compile(r"""[:;] |[(\n]|(?<!\w)b?['"]""")


def log_request(facts: Json) -> None:
    _requests.info(_line(facts))


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)


def describe(fault: BaseException) -> str:
    """Its kind and where it arose. Its text is left out, since libraries quote headers and bodies there."""
    frames = traceback.StackSummary.extract(traceback.walk_tb(fault.__traceback__), lookup_lines=False)
    places = (f"{frame.filename}:{frame.lineno}" for frame in reversed(frames[-8:]))
    return f"{type(fault).__name__} at {' from '.join(places)}"


def cause_of(fault: BaseException) -> str:
    """What the log may say of an error. Its client is told the whole message."""
    if isinstance(fault, ModelError):  # It is about a model's files, which are loaded without any request's text.
        return fault.with_flags()
    return _before_quotes(str(fault)) if isinstance(fault, ThinkcapError) else describe(fault)


def _before_quotes(message: str) -> str:
    """A message names its cause first. What follows may quote a request, a reply, or an upstream's echo of one."""
    return _QUOTING.split(message, maxsplit=1)[0].rstrip()


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if record.name == _requests.name:
            return record.getMessage()
        if record.name != log.name:  # A library's message can show any of the objects involved.
            message = f"{record.name}: {_before_quotes(str(record.msg))}"
        elif isinstance(record.args, tuple) and record.args:
            message = record.msg % tuple(
                cause_of(each) if isinstance(each, Exception) else each for each in record.args
            )
        else:
            message = record.getMessage()
        facts = {"level": record.levelname.lower(), "message": message.encode(errors="replace").decode()}
        if record.exc_info and (fault := record.exc_info[1]):
            facts["error"] = describe(fault)
        return _line(facts)


def _line(facts: Json) -> str:
    """In printable ASCII. msgspec would leave DEL, the C1 controls and the marks that reorder text as they are."""
    now = datetime.now(timezone.utc).isoformat().replace("+00:00", "Z")
    return json.dumps({"time": now, **facts}, separators=(",", ":"))
