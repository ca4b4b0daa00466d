"""The two ways in which `thinkcap run` hurries a model: the clock, and Ctrl-C."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

from thinkcap.core import Phase, Transcript


@contextmanager
def impatience(transcript: Transcript, think_seconds: float | None) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each token. The handler only takes note, since it can run in mid-step."""
    deadline, interrupted = inf, False

    def on_interrupt(*_: object) -> None:
        nonlocal interrupted
        yet_to_think = transcript.machine.parse_state(transcript.state).phase is Phase.BEFORE
        if interrupted or not (transcript.thinking or yet_to_think):
            raise KeyboardInterrupt
        interrupted = True

    def close_if_due() -> None:
        nonlocal deadline
        if transcript.thinking:
            now = time.monotonic()
            deadline = min(deadline, inf if think_seconds is None else now + think_seconds)
            if interrupted or now >= deadline:
                transcript.request_close("request" if interrupted else "deadline")

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield close_if_due
    finally:
        signal.signal(signal.SIGINT, previous)
