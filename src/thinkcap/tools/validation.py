"""Checks a call's arguments against its tool's schema. That comes from a client, so `checker` is another process."""

import json
import os
import subprocess
import sys
from contextlib import suppress

from thinkcap.core import ThinkcapError
from thinkcap.tools import checker

# A checker comes back only after a whole reply, so neither another thread nor an interrupt can mix two replies up.
_idle: list[subprocess.Popen[bytes]] = []


class SchemaError(ThinkcapError):
    """The schema itself is at fault, so no arguments can be checked against it."""


def start_checker() -> None:
    """Let a checker load while the model writes, so that the first check need not wait for it."""
    if hasattr(os, "fork") and not _idle:
        with suppress(OSError):  # The check itself will report it.
            _idle.append(_take_checker())


def find_mismatch(arguments: object, schema: object) -> str | None:
    """What is wrong with the arguments, or None if they fit."""
    try:
        verdicts = _ask_checker(arguments, schema) if hasattr(os, "fork") else list(checker.verdicts(arguments, schema))
    except RecursionError:
        raise SchemaError("it nests too deep") from None
    if not verdicts:
        limits = f"{checker.CPU_SECONDS} s of CPU time or {checker.MEMORY_BYTES >> 20} MiB"
        raise SchemaError(f"it takes over {limits}; simplify its patterns and references")
    if "schema_error" in verdicts[-1]:
        raise SchemaError(verdicts[-1]["schema_error"])
    return verdicts[-1].get("mismatch")


def _ask_checker(arguments: object, schema: object) -> list[checker.Verdict]:
    question = f"{json.dumps([arguments, schema])}\n".encode()
    process, verdicts = _take_checker(), list[checker.Verdict]()
    assert process.stdin and process.stdout
    process.stdin.write(question)
    process.stdin.flush()
    for line in process.stdout:
        if line.isspace():
            _idle.append(process)
            return verdicts
        verdicts.append(json.loads(line))
    raise ChildProcessError(f"the checker of tool calls ended with status {process.wait()}")


def _take_checker() -> subprocess.Popen[bytes]:
    """It ends when its input closes. In a session of its own, it outlasts a Ctrl-C that starts the gateway's drain."""
    with suppress(IndexError):
        if (process := _idle.pop()).poll() is None:
            return process
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {checker.__name__} import main; main()"
    command = [sys.executable, "-c", program, *sys.path]  # Only this process may know where its packages are.
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
