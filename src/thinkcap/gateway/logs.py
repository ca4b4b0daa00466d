"""The gateway's log: one JSON object to a line, with no prompt, query or key in it."""

import logging
import traceback
from datetime import datetime, timezone

import msgspec

from thinkcap.session.request import Json

log = logging.getLogger("thinkcap")
_requests = logging.getLogger("thinkcap.requests")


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


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if record.name == _requests.name:
            return message
        facts = {"level": record.levelname.lower(), "message": message.encode(errors="replace").decode()}
        if record.exc_info and (fault := record.exc_info[1]):
            # asyncio's further lines show the objects involved.
            facts |= {"message": facts["message"].partition("\n")[0], "error": describe(fault)}
        return _line(facts)


def _line(facts: Json) -> str:
    return msgspec.json.encode({"time": datetime.now(timezone.utc), **facts}).decode()
