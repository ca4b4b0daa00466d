"""The client. `Client`, `run`, `tune` and the gateway all stand on it."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import Emit
from thinkcap.chat.request import Request
from thinkcap.client.batch import Batch, InOrder, Result, Row
from thinkcap.client.driver import Driver
from thinkcap.client.endpoint import Endpoint, EndpointKeywords
from thinkcap.client.handle import RequestHandle
from thinkcap.client.keywords import BudgetKeywords, ChatKeywords, Messages, Question
from thinkcap.client.remote_close import with_remote_close
from thinkcap.client.reply import Reply, collect_reply
from thinkcap.client.retries import on_any
from thinkcap.client.stream import AsyncStream
from thinkcap.core import pick_options
from thinkcap.upstreams.base import Upstream
from thinkcap.upstreams.servers.gateway import Gateway

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ClientKeywords(BudgetKeywords, EndpointKeywords, total=False):
    effort: str | None


class AsyncClient:
    """Asks a reasoning model under a thinking budget.

    `source` is a server's URL, or a model to run in this process: a Hub id, a folder or a GGUF file. Budget options
    given here hold for every request that does not name its own. Nothing is loaded until the first request.
    """

    def __init__(self, source: str | os.PathLike[str], **keywords: "Unpack[ClientKeywords]") -> None:
        self._endpoint = Endpoint(source, keywords)
        self._defaults = BudgetDefaults(pick_options(keywords, ClientKeywords.__optional_keys__))
        effort = keywords.get("effort")  # A budget beside it goes with it, or the effort's own would come first.
        self._question = Question({"effort": effort, "budget": keywords.get("budget")} if effort is not None else {})

    async def chat(self, prompt: Messages, **keywords: "Unpack[ChatKeywords]") -> Reply:
        """One reply, to a question or to a list of messages in OpenAI's form."""
        return await self._reply(self._question.with_own(keywords), prompt)

    def stream(self, prompt: Messages, **keywords: "Unpack[ChatKeywords]") -> AsyncStream:
        """The same reply as it is written. Use it with `async with`."""
        question = self._question.with_own(keywords)
        return AsyncStream(partial(self._run, question.request(prompt)), question)

    async def batch(
        self,
        prompts: Iterable[Row],
        *,
        concurrency: int = 16,
        progress: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        **keywords: "Unpack[ChatKeywords]",
    ) -> list[Result]:
        """A reply for each row, in order. A row that fails has its error in its place.

        If it is cancelled, as by Ctrl-C, it stops and returns at once, with an error for each unfinished row.
        """
        results = InOrder(prompts)
        with suppress(asyncio.CancelledError):
            await results.fill(Batch(self, concurrency, progress, checkpoint, keywords))
        return results.all()

    def as_completed(
        self,
        prompts: Iterable[Row] | AsyncIterable[Row],
        *,
        concurrency: int = 16,
        progress: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        **keywords: "Unpack[ChatKeywords]",
    ) -> AsyncGenerator[tuple[Any, Result], None]:
        """Each row's id or position, with its reply or error, as it finishes. Rows are read as they are needed."""
        return Batch(self, concurrency, progress, checkpoint, keywords).run(prompts)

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
            http = endpoint.http if endpoint.upstream.name == Gateway.name else None
            send = with_remote_close(http, handle, emit) if http else emit
            await Driver([endpoint], endpoint, model, self._defaults, handle).run(request, send)

        await on_any([self._endpoint], handle, serve)

    async def _reply(self, question: Question, prompt: Messages) -> Reply:
        request = question.request(prompt)
        return question.finish(await collect_reply(lambda emit: self._run(request, emit, RequestHandle())))
