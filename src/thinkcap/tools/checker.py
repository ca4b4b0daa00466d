"""A program that checks arguments with jsonschema-rs, each time in a fork with limited CPU time and memory.

The library cannot be interrupted, and a short schema can keep it busy for hours or make it abort the process.

Each line of input is `[arguments, schema]`. The reply is a line for each verdict, and then an empty line. The last
verdict holds, and there is none if the check passed a limit first.
"""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from thinkcap.tools.standard_schema import standard_schema

CPU_SECONDS = 0.25
MEMORY_BYTES = 512 << 20

_URI = "tool:///parameters"
_LONGEST_MESSAGE = 200

Verdict = dict[str, str]  # It is empty if the arguments fit, and otherwise has a `mismatch` or a `schema_error`.


def verdicts(arguments: object, schema: object) -> Iterator[Verdict]:
    import jsonschema_rs as library

    standard, refusing = standard_schema(schema), None
    # Zod's patterns are JavaScript's, and pydantic's are Rust's, where `\w` matches any letter. Either reading will do.
    for syntax in ("ecma262", "engine"):
        try:
            # Behind a reference, a schema is not held to the metaschema, so draft 7's `items` and the like still work.
            validator = library.Draft202012Validator(
                {"$ref": _URI},
                registry=library.Registry([(_URI, standard)], draft=library.Draft202012, retriever=_refuse),
                retriever=_refuse,
                pattern_options=library.FancyRegexOptions(syntax=syntax),
            )
        except ValueError as error:
            if not refusing:
                yield {"schema_error": _shortened(getattr(error, "message", str(error)))}
            continue
        if validator.is_valid(arguments):
            yield {}
            return
        refusing = validator
        yield {"mismatch": "$: they are not valid"}
    if refusing:
        try:
            refusing.validate(arguments)  # To find the place can take far longer.
        except library.ValidationError as error:
            path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
            yield {"mismatch": _shortened(f"${path}: {error.message}")}


def _shortened(message: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} [...] {message[-half:]}"


def _refuse(uri: str) -> NoReturn:
    raise LookupError("no other document is read; put it under $defs")


def _check_within_limits(line: bytes) -> None:
    import resource

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # A panic's message may quote the arguments.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    arguments, schema = json.loads(line)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # With no handler, its signal ends the process.
    for verdict in verdicts(arguments, schema):
        os.write(sys.stdout.fileno(), f"{json.dumps(verdict)}\n".encode())


def main() -> None:
    list(verdicts(None, {}))  # Each fork finds the library loaded.
    for line in sys.stdin.buffer:
        if not os.fork():
            try:
                _check_within_limits(line)
            finally:
                os._exit(0)
        os.wait()
        os.write(sys.stdout.fileno(), b"\n")
