"""Stops the rendering or tokenising of a prompt once it cannot fit, or once nobody waits for it.

Both run in threads, which cannot be cancelled. A thread inherits its caller's context variables, so the limit is kept
in one, and the work checks it as it goes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from thinkcap.core import ContextError, ThinkcapError

MOST_TOKENS_IF_UNKNOWN = 1 << 20
_CHARACTERS_PER_TOKEN = 32  # This is eight times what prose takes.


@dataclass
class _Limit:
    context_tokens: int | None
    is_abandoned: bool = False


_limit: ContextVar[_Limit | None] = ContextVar("prompt_limit", default=None)


@contextmanager
def prompt_limit(context_tokens: int | None) -> Iterator[None]:
    """Limits the threads that are started inside the block. After the block, they stop at their next check."""
    token = _limit.set(limit := _Limit(context_tokens))
    try:
        yield
    finally:
        limit.is_abandoned = True
        _limit.reset(token)


def check_progress(tokens: int = 0, characters: int = 0) -> None:
    """Raises if work on a prompt of at least this size must stop."""
    if (limit := _limit.get()) is None:
        return
    if limit.is_abandoned:
        raise ThinkcapError("the request was cancelled")
    if tokens > (most := limit.context_tokens or MOST_TOKENS_IF_UNKNOWN):
        holder = "the model's context holds" if limit.context_tokens else "a model with no stated context is given"
        raise ContextError(f"prompt is too long: it has over {tokens} tokens and {holder} {most}; shorten the prompt")
    if characters > (most := _CHARACTERS_PER_TOKEN * max(most, MOST_TOKENS_IF_UNKNOWN)):
        raise ContextError(f"prompt is too long: it renders to over {most:,} characters; shorten the prompt")
