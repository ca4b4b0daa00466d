"""The limits that a server does not declare, learnt from what it refuses."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace

from thinkcap.core import ContextError, UpstreamError
from thinkcap.session.call import Call, Chunk
from thinkcap.upstreams.base import Receive, log

_OVERFLOW = re.compile(
    r"context (?:length|size|window)|maximum allowed length|max_model_len|max_seq_len|exceed_context", re.IGNORECASE
)
_STATED_LIMIT = re.compile(rf"(?:{_OVERFLOW.pattern})\D{{1,24}}(\d{{2,9}})", re.IGNORECASE)
_KEPT_BACK = 16  # Tokens that a server may keep for itself, as for drafts, beyond the limit that it states.
_MOST_ATTEMPTS = 4


class Limits:
    """A refusal may have another cause, so a limit is believed only once a call within it has been accepted."""

    def __init__(self, context_tokens: int | None) -> None:
        self.context_tokens = context_tokens
        self.output_tokens: int | None = None  # The operator's cap on a response.
        self.takes_bans = True

    async def send(self, call: Call, receive: Receive, send: Callable[[Call, Receive], Awaitable[bool]]) -> bool:
        """`send`, with the call cut down until the server accepts it."""
        used = call.prompt.tokens + len(call.generated)
        context_tokens, takes_bans, accepted = self.context_tokens, self.takes_bans, False

        async def receive_accepted(chunk: Chunk) -> bool:
            nonlocal accepted
            if not accepted:
                accepted = True
                self.context_tokens = _least(self.context_tokens, context_tokens)
                if self.takes_bans and not takes_bans:
                    self.takes_bans = False
                    log.info("the upstream refuses bans, so a model that insists can end with no answer")
            return await receive(chunk)

        attempts = 0
        while True:
            room = context_tokens and context_tokens - used
            allowed = self.output_tokens and self.output_tokens - len(call.generated)
            max_tokens = min(count for count in (call.max_tokens, room, allowed) if count is not None)
            if max_tokens <= 0:
                await receive(Chunk([], "length"))
                return True
            if max_tokens < call.max_tokens or not takes_bans:
                call = replace(call, max_tokens=max_tokens, ban=call.ban if takes_bans else ())
            try:
                return await send(call, receive_accepted)
            except UpstreamError as error:
                attempts += 1
                if accepted or attempts == _MOST_ATTEMPTS or error.status not in (400, 413, 422):
                    raise
                if _OVERFLOW.search(str(error)):
                    context_tokens = _context_within(error, asked=used + max_tokens, needed=call.prompt.tokens)
                elif call.ban:
                    takes_bans = False
                else:
                    raise


def as_context_error(error: UpstreamError) -> ContextError | None:
    if error.status not in (400, 413, 422) or not _OVERFLOW.search(str(error)):
        return None
    return ContextError(f"prompt is too long: {error}")  # Agents compact their history when they read these words.


def _context_within(refusal: UpstreamError, asked: int, needed: int) -> int:
    stated = _STATED_LIMIT.search(str(refusal))
    limit = 0 if not stated else int(stated[1]) - 2 if int(stated[1]) < asked else asked - _KEPT_BACK
    if limit <= needed:
        raise refusal
    return limit


def _least(known: int | None, found: int | None) -> int | None:
    return min(filter(None, (known, found)), default=None)
