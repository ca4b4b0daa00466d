"""A handle on one request while it runs."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from thinkcap.client.slots import Lease
from thinkcap.core import BudgetError, Fault
from thinkcap.session.chat_session import ChatSession
from thinkcap.session.closes.early import AnswerNow
from thinkcap.session.session import Session

PRIORITY_HEADER = "X-Vllm-Priority"


@dataclass
class RequestHandle:
    affinity: str = field(default_factory=lambda: secrets.token_hex(8))  # All its calls carry this, for a router.
    rank: int | None = None  # The data-parallel rank, if its client names one.
    priority: int = 0  # In the server's own terms.
    arrived: float = field(default_factory=time.monotonic)
    is_large: bool = False  # Its messages are so many or so long that work on them leaves the event loop.

    sessions: Sequence[Session | ChatSession] = ()
    leases: list[Lease] = field(default_factory=list)
    close: AnswerNow = field(default_factory=AnswerNow)
    delegated: bool = False
    gateway_thinks: bool | None = None  # Whether a gateway, which closes a thought if asked, may still have one open.
    has_output: bool = False  # Until then, a fault can make it begin again.

    endpoint: str | None = None  # The name of the last that it went to.
    any_is_answering: Callable[[], bool] = lambda: False  # Of those that it may go to.
    faults: list[tuple[str, Fault]] = field(default_factory=list)  # With the name of the endpoint.
    calls: int = 0  # Generating calls made so far.
    queued: float = 0  # The longest wait for a slot, in seconds.
    pauses: list[float] = field(default_factory=list)  # Seconds from a thought's last chunk to the first after its cut.
    headers: dict[str, str] = field(default_factory=dict)  # Those of its client that the upstream is to see.
    _next_step: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def priority_in_force(self) -> int:
        """As at vLLM, the header outranks the field."""
        header = self.headers.get(PRIORITY_HEADER, "")
        return int(header) if re.fullmatch(r"[-+]?\d{1,18}", header) else self.priority

    @property
    def may_think(self) -> bool:
        return bool(self.gateway_thinks) or any(session.may_think for session in self.sessions)

    async def yield_to_others(self) -> None:
        """Choices become ready together. They take one step to a pass of the event loop, as a lone choice would."""
        async with self._next_step:
            await asyncio.sleep(0)

    def answer_now(self) -> None:
        if self.delegated and self.gateway_thinks is None:
            raise BudgetError("this request went to a chat route that cannot close a thought early")
        self.close.requested = True

    def release_slots(self) -> None:
        """For a reader that has stopped. The server does not wait for it, and neither should other requests."""
        for lease in self.leases:
            lease.release()
