"""A reply that is read as it is written."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine

from thinkcap.chat.events import Content, Emit, Event, Reasoning
from thinkcap.client.handle import RequestHandle
from thinkcap.client.keywords import Question
from thinkcap.client.reply import Reply, reply_from
from thinkcap.core import Delta, Report

_READER_SECONDS = 1  # A reader that takes longer may itself be waiting for another request.


class AsyncStream:
    """Entering it sends the request, and leaving it cancels what is left. The model waits for a slow reader."""

    def __init__(self, run: Callable[[Emit, RequestHandle], Coroutine[None, None, None]], question: Question) -> None:
        self._run, self._question, self._handle = run, question, RequestHandle()
        self._task: asyncio.Task[None] | None = None
        self._batches: asyncio.Queue[list[Event] | None] = asyncio.Queue()  # None follows the last.
        self._events: list[Event] = []
        self._deltas: deque[Delta] = deque()
        self._resume = asyncio.Event()

    def answer_now(self) -> None:
        """Close the thought at its next token. It does nothing once the answer has begun."""
        self._handle.answer_now()

    @property
    def thinking(self) -> bool:
        """Whether `answer_now` could still close a thought."""
        return self._handle.may_think

    @property
    def report(self) -> Report | None:
        """The report so far, or None if the request was delegated."""
        return self._handle.sessions[0].report() if self._handle.sessions else None

    async def reply(self) -> Reply:
        """The whole reply. It reads whatever is left of the stream."""
        async for _ in self:
            pass
        return self._question.finish(reply_from(self._events))

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def __aenter__(self) -> "AsyncStream":
        try:
            await self._read()  # The first event comes once the prompt is ready, so a bad request is refused here.
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __aiter__(self) -> "AsyncStream":
        return self

    async def __anext__(self) -> Delta:
        while not self._deltas:
            if not await self._read():
                if self._question.schema:  # A reader of the deltas alone must hear of broken JSON too.
                    self._question.finish(reply_from(self._events))
                raise StopAsyncIteration
        return self._deltas.popleft()

    async def _read(self) -> bool:
        """Let the model go on, and take its next events. False if there are no more."""
        if self._task is None:
            self._task = asyncio.create_task(self._run(self._emit, self._handle))
            self._task.add_done_callback(lambda _: self._batches.put_nowait(None))
        self._resume.set()
        if (events := await self._batches.get()) is None:
            self._batches.put_nowait(None)
            if self._task.cancelled():
                raise RuntimeError("the stream was closed before its end; read it inside its `with` block")
            self._task.result()
            return False
        self._events += events
        for event in events:
            if isinstance(event, Reasoning):
                self._deltas.append(Delta(event.text, ""))
            elif isinstance(event, Content):
                self._deltas.append(Delta("", event.text))
        return True

    async def _emit(self, events: list[Event]) -> None:
        """Waiting for the reader makes `answer_now` act on the token after the last one read."""
        if events:
            self._resume.clear()
            self._batches.put_nowait(events)
            patience = asyncio.get_running_loop().call_later(_READER_SECONDS, self._handle.release_slots)
            try:
                await self._resume.wait()
            finally:
                patience.cancel()
