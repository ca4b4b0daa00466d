"""The limits that a server does not declare. A refusal only prompts the question, and our own probe answers it."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace

from thinkcap.chat.generation import GenerateRequest, Prompt
from thinkcap.core import Fault, UpstreamError
from thinkcap.upstreams.base import Receive
from thinkcap.upstreams.faults import OVERFLOW
from thinkcap.upstreams.servers.learned import Learned

_STATED_LIMIT = re.compile(rf"(?:{OVERFLOW.pattern})\D{{1,24}}(\d{{2,9}})", re.IGNORECASE)
_KEPT_BACK = 16  # Tokens that a server may keep for itself, as for drafts, beyond the limit that it states.
_MOST_ATTEMPTS = 4


def fitted(call: GenerateRequest, learned: Learned) -> GenerateRequest:
    excess = _size(call) - learned.context_tokens if learned.context_tokens else 0
    if excess <= 0 and (learned.takes_bans or not call.ban):
        return call
    return replace(call, max_tokens=call.max_tokens - max(excess, 0), ban=call.ban if learned.takes_bans else ())


def may_show_a_limit(error: UpstreamError, call: GenerateRequest) -> bool:
    """Whether a smaller call might have been accepted. Some servers refuse a ban by breaking the stream."""
    if error.kind is Fault.OVERFLOW:
        return _context_within(error, _size(call)) > call.prompt.tokens
    return error.kind in (Fault.REFUSED, Fault.BROKEN, Fault.FAILED) and bool(call.ban)


async def find_limits(
    refused: GenerateRequest, prompt: Prompt, probe: Callable[[GenerateRequest, Receive], Awaitable[bool]]
) -> tuple[int | None, bool]:
    """The context, if it is less than was asked for, and whether bans are refused.

    A request may be refused for its own fields, so as much is asked for with a prompt of ours. A limit is believed once
    a call within it has been accepted.
    """
    size, ban = _size(refused), refused.ban
    for _ in range(_MOST_ATTEMPTS):
        try:
            await probe(call := GenerateRequest(prompt, [], max(size - prompt.tokens, 1), ban), stop_at_once)
        except UpstreamError as error:
            if not may_show_a_limit(error, call):
                raise
            size, ban = (_context_within(error, size), ban) if error.kind is Fault.OVERFLOW else (size, ())
        else:
            return size if size < _size(refused) else None, ban != refused.ban
    return None, False


async def stated_in_refusal(probe: Awaitable[object], number: re.Pattern[str]) -> int:
    """For a probe that is meant to be refused. Returns 0 if it was not, or not with that number."""
    try:
        await probe
    except UpstreamError as error:
        if error.kind in (Fault.BUSY, Fault.UNREACHABLE, Fault.BROKEN, Fault.STALLED):
            raise
        if stated := number.search(str(error)):
            return int(stated[1])
    return 0


async def stop_at_once(_: object) -> bool:
    """For a probe that only asks whether a call is accepted."""
    return False


def _size(call: GenerateRequest) -> int:
    return call.prompt.tokens + len(call.generated) + call.max_tokens


def _context_within(refusal: UpstreamError, asked: int) -> int:
    stated = _STATED_LIMIT.search(str(refusal))
    return 0 if not stated else int(stated[1]) - 2 if int(stated[1]) < asked else asked - _KEPT_BACK
