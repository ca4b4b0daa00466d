"""The client. `Client`, `run`, `tune` and the gateway all stand on it."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import Emit
from thinkcap.chat.request import Request
from thinkcap.client.batch import Batch
from thinkcap.client.driver import Driver
from thinkcap.client.endpoint import Endpoint, EndpointKeywords
from thinkcap.client.handle import RequestHandle
from thinkcap.client.keywords import BudgetKeywords, ChatKeywords, Messages, Question
from thinkcap.client.reply import Reply, collect_reply
from thinkcap.client.retries import on_any
from thinkcap.client.stream import AsyncStream
from thinkcap.core import ThinkcapError, pick_options
from thinkcap.upstreams.base import Upstream

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ClientKeywords(BudgetKeywords, EndpointKeywords, total=False):
    pass


class AsyncClient:
    """Asks a reasoning model under a thinking budget.

    `source` is a server's URL, or a model to run in this process: a Hub id, a folder or a GGUF file. Budget options
    given here hold for every request that does not name its own. Nothing is loaded until the first request.
    """

    def __init__(self, source: str | os.PathLike[str], **keywords: "Unpack[ClientKeywords]") -> None:
        self._endpoint = Endpoint(source, keywords)
        self._defaults = BudgetDefaults(pick_options(keywords, ClientKeywords.__optional_keys__))

    async def chat(self, prompt: Messages, **keywords: "Unpack[ChatKeywords]") -> Reply:
        """One reply, to a question or to a list of messages in OpenAI's form."""
        return await self._reply(Question(keywords).request(prompt))

    def stream(self, prompt: Messages, **keywords: "Unpack[ChatKeywords]") -> AsyncStream:
        """The same reply as it is written. Use it with `async with`."""
        return AsyncStream(partial(self._run, Question(keywords).request(prompt)))

    async def batch(
        self,
        prompts: Iterable[Messages],
        *,
        concurrency: int = 16,
        progress: bool = True,
        **keywords: "Unpack[ChatKeywords]",
    ) -> list[Reply | ThinkcapError]:
        """A reply for each prompt, in order. A prompt that fails has its error in its place.

        If it is cancelled, as by Ctrl-C, it stops and returns at once, with an error for each unfinished prompt.
        """
        batch = Batch(prompts, concurrency, progress, keywords)
        with suppress(asyncio.CancelledError):
            await self._run_batch(batch)
        return batch.results()

    async def connect(self) -> Upstream:
        """Find the server, or read the model's files. What it returns is for thinkcap's own commands."""
        return await self._endpoint.connect()

    async def aclose(self) -> None:
        await self._endpoint.aclose()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _run(self, request: Request, emit: Emit, handle: RequestHandle) -> None:
        async def serve(endpoint: Endpoint) -> None:
            model = await (await endpoint.connect()).model(endpoint.model)
            await Driver([endpoint], endpoint, model, self._defaults, handle).run(request, emit)

        await on_any([self._endpoint], handle, serve)

    async def _run_batch(self, batch: Batch) -> None:
        await (await self.connect()).warm_up()  # A fault here is no one prompt's.
        await batch.run(self._reply)

    async def _reply(self, request: Request) -> Reply:
        return await collect_reply(lambda emit: self._run(request, emit, RequestHandle()))
