"""The limits that a server does not declare. A refusal only prompts the question, and our own probe answers it."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace

from thinkcap.chat.generation import Chunk, GenerateRequest, Prompt
from thinkcap.core import ContextError, UpstreamError
from thinkcap.upstreams.base import Receive, log

_OVERFLOW = re.compile(
    r"context (?:length|size|window)|maximum allowed length|max_model_len|max_seq_len|exceed_context", re.IGNORECASE
)
_STATED_LIMIT = re.compile(rf"(?:{_OVERFLOW.pattern})\D{{1,24}}(\d{{2,9}})", re.IGNORECASE)
_KEPT_BACK = 16  # Tokens that a server may keep for itself, as for drafts, beyond the limit that it states.
_MOST_ATTEMPTS = 4

Send = Callable[[GenerateRequest, Receive], Awaitable[bool]]


class Limits:
    """A request may be refused for its own fields, so nothing that it meets is believed for the others."""

    def __init__(self, context_tokens: int | None, sample: Callable[[], Awaitable[Prompt]], probe: Send) -> None:
        self.context_tokens = context_tokens
        self.takes_bans = True
        self._sample, self._probe = sample, probe

    async def send(self, call: GenerateRequest, receive: Receive, send: Send) -> bool:
        """`send`, with the call cut down to what the server accepts."""
        accepted = False

        async def receive_accepted(chunk: Chunk) -> bool:
            nonlocal accepted
            accepted = True
            return await receive(chunk)

        while (call := self._fitted(call)).max_tokens > 0:
            try:
                return await send(call, receive_accepted)
            except UpstreamError as error:
                overflows = as_context_error(error) is not None
                if accepted or not _is_refusal(error) or not (overflows or call.ban):
                    raise
                if overflows:
                    _context_within(error, _size(call), needed=call.prompt.tokens)  # Raises if the prompt is at fault.
                await self._find_limits(call)
                if not overflows:
                    call = replace(call, ban=())  # Beside the request's own biases, it may be too much.
                elif self._fitted(call) == call:
                    raise
        await receive(Chunk([], "length"))
        return True

    def _fitted(self, call: GenerateRequest) -> GenerateRequest:
        excess = _size(call) - self.context_tokens if self.context_tokens else 0
        if excess <= 0 and (self.takes_bans or not call.ban):
            return call
        return replace(call, max_tokens=call.max_tokens - max(excess, 0), ban=call.ban if self.takes_bans else ())

    async def _find_limits(self, refused: GenerateRequest) -> None:
        """Ask for as much with a prompt of our own. A limit is believed once a call within it has been accepted."""
        prompt, size, ban = await self._sample(), _size(refused), refused.ban
        for _ in range(_MOST_ATTEMPTS):
            try:
                await self._probe(GenerateRequest(prompt, [], max(size - prompt.tokens, 1), ban), stop_at_once)
            except UpstreamError as error:
                if as_context_error(error):
                    size = _context_within(error, size, needed=prompt.tokens)
                elif ban and _is_refusal(error):
                    ban = ()
                else:
                    raise
                continue
            if size < _size(refused):
                self.context_tokens = min(size, self.context_tokens or size)
            if self.takes_bans and ban != refused.ban:
                self.takes_bans = False
                log.info("the upstream refuses bans, so a model that insists can end with no answer")
            return


async def stop_at_once(_: object) -> bool:
    """For a probe that only asks whether a call is accepted."""
    return False


def as_context_error(error: UpstreamError) -> ContextError | None:
    if not _is_refusal(error) or not _OVERFLOW.search(str(error)):
        return None
    return ContextError(f"prompt is too long: {error}")  # Agents compact their history when they read these words.


def _is_refusal(error: UpstreamError) -> bool:
    return error.status in (400, 413, 422)


def _size(call: GenerateRequest) -> int:
    return call.prompt.tokens + len(call.generated) + call.max_tokens


def _context_within(refusal: UpstreamError, asked: int, needed: int) -> int:
    stated = _STATED_LIMIT.search(str(refusal))
    limit = 0 if not stated else int(stated[1]) - 2 if int(stated[1]) < asked else asked - _KEPT_BACK
    if limit <= needed:
        raise refusal
    return limit
