"""`AsyncClient` for code that is not async. It runs in a thread of its own, so it works inside a running loop too."""

import asyncio
import os
import weakref
from collections.abc import Coroutine, Generator, Iterable
from contextlib import suppress
from threading import Thread
from typing import TYPE_CHECKING, Any, TypeVar

from thinkcap.client.async_client import AsyncClient, ClientKeywords
from thinkcap.client.batch import Batch, InOrder, Result, Row
from thinkcap.client.keywords import ChatKeywords, Messages
from thinkcap.client.reply import Reply
from thinkcap.client.stream import AsyncStream
from thinkcap.core import Delta, Report

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


class Client:
    """Asks a reasoning model under a thinking budget.

    `source` is a server's URL, or a model to run in this process: a Hub id, a folder or a GGUF file. Budget options
    given here hold for every request that does not name its own. Threads may share a client.
    """

    def __init__(self, source: str | os.PathLike[str], **keywords: "Unpack[ClientKeywords]") -> None:
        self._client = AsyncClient(source, **keywords)
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=_serve, args=(self._loop, self._client), name="thinkcap", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)

    def chat(self, prompt: Messages, **keywords: "Unpack[ChatKeywords]") -> Reply:
        """One reply, to a question or to a list of messages in OpenAI's form."""
        return self._wait(self._client.chat(prompt, **keywords))

    def stream(self, prompt: Messages, **keywords: "Unpack[ChatKeywords]") -> "Stream":
        """The same reply as it is written. Use it with `with`."""
        return Stream(self, self._client.stream(prompt, **keywords))

    def batch(
        self,
        prompts: Iterable[Row],
        *,
        concurrency: int = 16,
        progress: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        **keywords: "Unpack[ChatKeywords]",
    ) -> list[Result]:
        """A reply for each row, in order. A row that fails has its error in its place.

        On Ctrl-C it stops and returns at once, with an error for each unfinished row.
        """
        results = InOrder(prompts)
        with suppress(KeyboardInterrupt):
            self._wait(results.fill(Batch(self._client, concurrency, progress, checkpoint, keywords)))
        return results.all()

    def as_completed(
        self,
        prompts: Iterable[Row],
        *,
        concurrency: int = 16,
        progress: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        **keywords: "Unpack[ChatKeywords]",
    ) -> Generator[tuple[Any, Result], None, None]:
        """Each row's id or position, with its reply or error, as it finishes. Rows are read as they are needed."""
        return self._completed(Batch(self._client, concurrency, progress, checkpoint, keywords), prompts)

    def close(self) -> None:
        self._stop()
        self._thread.join()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _completed(self, batch: Batch, rows: Iterable[Row]) -> Generator[tuple[Any, Result], None, None]:
        """`Batch.run`, with the rows read in the caller's thread, as a database's cursor demands."""
        try:
            self._wait(batch.start(rows))
            try:
                for row in rows:
                    yield from self._wait(batch.add(row))
            except Exception as error:
                batch.fault = error
            while finished := self._wait(batch.drain()):
                yield from finished
        finally:
            # The garbage collector may end a generator in any thread, so this must not wait for the loop.
            if self._stop.alive:
                self._loop.call_soon_threadsafe(batch.close)
            else:
                batch.close()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._stop.alive:
            work.close()
            raise RuntimeError("the client is closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After a Ctrl-C, so that the model stops too.


class Stream:
    """Entering it sends the request, and leaving it cancels what is left. The model waits for a slow reader."""

    def __init__(self, client: Client, stream: AsyncStream) -> None:
        self._wait, self._stream = client._wait, stream

    def answer_now(self) -> None:
        """Close the thought at its next token. It does nothing once the answer has begun. Any thread may call it."""
        self._stream.answer_now()

    @property
    def thinking(self) -> bool:
        """Whether `answer_now` could still close a thought."""
        return self._stream.thinking

    @property
    def report(self) -> Report | None:
        """The report so far, or None if the request was delegated."""
        return self._stream.report

    def reply(self) -> Reply:
        """The whole reply. It reads whatever is left of the stream."""
        return self._wait(self._stream.reply())

    def close(self) -> None:
        self._wait(self._stream.aclose())

    def __enter__(self) -> "Stream":
        self._wait(self._stream.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Delta:
        try:
            return self._wait(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None


def _serve(loop: asyncio.AbstractEventLoop, client: AsyncClient) -> None:
    loop.run_forever()
    loop.run_until_complete(_shut_down(client))
    loop.close()


async def _shut_down(client: AsyncClient) -> None:
    unfinished = asyncio.all_tasks() - {asyncio.current_task()}
    for task in unfinished:
        task.cancel()
    await asyncio.gather(*unfinished, return_exceptions=True)
    await client.aclose()
