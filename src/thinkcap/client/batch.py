"""Many rows under shared keywords. No finished reply is lost to another row's error, or to an interrupt."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping, Sized
from contextlib import ExitStack, aclosing, closing, suppress
from typing import TYPE_CHECKING, Any

from thinkcap.client.keywords import ChatKeywords, Messages, Question
from thinkcap.client.progress import progress_bar
from thinkcap.client.reply import Reply
from thinkcap.client.schema import SchemaError
from thinkcap.core import ThinkcapError, refusal, whole_number

if TYPE_CHECKING:
    from thinkcap.client.async_client import AsyncClient
    from thinkcap.client.checkpoint import Checkpoint

log = logging.getLogger("thinkcap")

Row = Messages | Mapping[str, Any]  # A mapping has a `prompt`, and may have an `id` and keywords of its own.
Result = Reply | ThinkcapError
Finished = tuple[Any, Result]


class Batch:
    """Holds at most `concurrency` rows, from when each is read until its result is taken."""

    def __init__(
        self,
        client: "AsyncClient",
        concurrency: int,
        progress: bool,
        checkpoint: str | os.PathLike[str] | None,
        keywords: ChatKeywords,
    ) -> None:
        self._client, self._question = client, client._question.with_own(keywords)
        self._concurrency = whole_number("concurrency", concurrency, least=1) or 1
        self._progress, self._path = progress, checkpoint
        self._checkpoint: Checkpoint | None = None
        self._held = ExitStack()
        self._added = 0
        self._tasks: set[asyncio.Task[Finished]] = set()
        self._finished: asyncio.Queue[asyncio.Task[Finished]] = asyncio.Queue()
        self.by_position = False  # Whether a result is labelled with its row's position even if that has an id.
        self.fault: Exception | None = None  # Why no more rows are read. It is raised once those in hand are done.

    async def run(self, rows: Iterable[Row] | AsyncIterable[Row]) -> AsyncGenerator[Finished, None]:
        try:
            await self.start(rows)
            try:
                async with aclosing(self._read(rows)) as steps:
                    async for finished in steps:
                        for each in finished:
                            yield each
            except Exception as error:
                self.fault = error
            while finished := await self.drain():
                for each in finished:
                    yield each
        finally:
            self.close()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def start(self, rows: object) -> None:
        _refuse_one_prompt(rows)
        upstream = await self._client.connect()  # A fault here is no one row's.
        await upstream.warm_up()
        if self._path is not None:
            from thinkcap.client.checkpoint import Checkpoint

            model = await upstream.model(self._client._endpoint.model)
            setup = {"model": model.name, **self._settings(self._question)}  # The server may move.
            self._checkpoint = self._held.enter_context(closing(await asyncio.to_thread(Checkpoint, self._path, setup)))
        total = len(rows) if isinstance(rows, Sized) else None
        self._advance = self._held.enter_context(progress_bar("prompts", total, shown=self._progress))

    async def add(self, row: Row) -> list[Finished]:
        """Begin a row, and wait until there is room for another. Returns those that have finished."""
        self._tasks.add(task := asyncio.create_task(self._answer(self._added, row)))
        task.add_done_callback(self._finished.put_nowait)
        self._added += 1
        await asyncio.sleep(0)  # The task reads its row now, since a generator may use the same object again.
        return await self._take(leave=self._concurrency - 1)

    async def drain(self) -> list[Finished]:
        """Wait for more of the rows in hand. When none is left, it closes the batch and returns none."""
        if self._tasks:
            return await self._take(leave=len(self._tasks) - 1)
        self.close()
        if self.fault:
            raise self.fault
        return []

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._held.close()

    async def _read(self, rows: Iterable[Row] | AsyncIterable[Row]) -> AsyncGenerator[list[Finished], None]:
        """Begins each row. Results come while an async source waits, since it may be waiting for one of them."""
        if not isinstance(rows, AsyncIterable):
            for row in rows:
                yield await self.add(row)
            return
        source = aiter(rows)
        while True:
            reading = asyncio.ensure_future(anext(source))
            try:
                while not reading.done():
                    await asyncio.wait([reading, *self._tasks], return_when=asyncio.FIRST_COMPLETED)
                    yield await self._take(leave=self._concurrency)
            finally:
                reading.cancel()
            if isinstance(reading.exception(), StopAsyncIteration):
                return
            yield await self.add(reading.result())

    def _settings(self, question: Question) -> dict[str, Any]:
        return {**self._client._defaults.options, **question.settings}

    async def _take(self, leave: int) -> list[Finished]:
        taken = []
        while len(self._tasks) > leave or not self._finished.empty():
            self._tasks.remove(task := await self._finished.get())
            taken.append(task.result())
            self._advance(failed=isinstance(taken[-1][1], ThinkcapError))
        return taken

    async def _answer(self, position: int, row: Row) -> Finished:
        """Only a checkpoint that cannot be written raises, since to go on would be to lose replies."""
        own = dict(row) if isinstance(row, Mapping) else {"prompt": row}
        given_id, checkpoint = own.pop("id", None), self._checkpoint
        row_id = position if given_id is None else given_id
        label = position if self.by_position else row_id
        try:
            if "prompt" not in own:
                raise refusal("prompt", f"is missing from this row, which has only {[*own]!r:.200}")
            prompt = own.pop("prompt")
            question = self._question.with_own(own)
            key = (
                checkpoint.next_key({"id": given_id, "prompt": prompt, **self._settings(question)})
                if checkpoint
                else ""
            )
            if checkpoint and (saved := checkpoint.find(key)):
                with suppress(SchemaError):  # The class may have grown stricter, and then the row is asked again.
                    return label, question.finish(saved)
            reply = await self._client._reply(question, prompt)
        except Exception as error:
            return label, _as_thinkcap_error(error)
        if checkpoint:
            checkpoint.save(key, row_id, reply)
        return label, reply


class InOrder:
    """A batch's results as a list, which has an entry for each row even if the run is interrupted."""

    def __init__(self, rows: Iterable[Row]) -> None:
        _refuse_one_prompt(rows)
        self._rows = [*rows]
        self._done: dict[int, Result] = {}

    async def fill(self, batch: Batch) -> None:
        batch.by_position = True
        async with aclosing(batch.run(self._rows)) as finished:
            async for position, result in finished:
                self._done[position] = result

    def all(self) -> list[Result]:
        if len(self._done) < len(self._rows):
            log.warning("the batch was interrupted with %d of %d prompts done", len(self._done), len(self._rows))
        why = "the batch was interrupted before this prompt had its reply; ask it again"
        return [self._done.get(position) or ThinkcapError(why) for position in range(len(self._rows))]


def _refuse_one_prompt(rows: object) -> None:
    if isinstance(rows, str):
        raise refusal("prompts", "must be a list; use chat for one prompt")
    if isinstance(rows, Mapping) or hasattr(rows, "columns"):  # A loop over either gives its names, not its rows.
        raise refusal("prompts", f'must be a list, not a {type(rows).__name__}; a row is {{"id": ..., "prompt": ...}}')


def _as_thinkcap_error(error: Exception) -> ThinkcapError:
    """Callers tell a failure from a reply by this one type."""
    if isinstance(error, ThinkcapError):
        return error
    wrapped = ThinkcapError(f"{type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
