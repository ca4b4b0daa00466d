"""The client. `Client`, `run`, `tune` and the gateway all stand on it."""

import asyncio
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, get_args

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import Emit
from thinkcap.chat.request import Request
from thinkcap.client.batch import Batch
from thinkcap.client.driver import Driver, RequestHandle
from thinkcap.client.keywords import BudgetKeywords, ChatKeywords, Messages, Question, refuse_broken_text
from thinkcap.client.reply import Reply
from thinkcap.client.stream import AsyncStream
from thinkcap.core import Mode, ThinkcapError, amount, pick_options, refusal
from thinkcap.formats.detect import override
from thinkcap.upstreams.base import Hints, Upstream
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.server import connect

if TYPE_CHECKING:
    from typing_extensions import Unpack

_URL = re.compile(r"\w+://.*|(?:[\w.-]+|\[[\w:]+\]):\d+(?:/.*)?")


def is_url(source: str) -> bool:
    return bool(_URL.fullmatch(source))


class ClientKeywords(BudgetKeywords, total=False):
    model: str | None  # Its name on a server that has several.
    api_key: str | None
    tokenizer: str | None  # The server's model, if it cannot be found.
    start: str | None
    end: str | None
    close: str | None
    mode: Mode
    timeout: float  # The seconds for which a server may be silent.


class AsyncClient:
    """Asks a reasoning model under a thinking budget.

    `source` is a server's URL, or a model to run in this process: a Hub id, a folder or a GGUF file. Budget options
    given here hold for every request that does not name its own. Nothing is loaded until the first request.
    """

    def __init__(self, source: str | os.PathLike[str], **keywords: "Unpack[ClientKeywords]") -> None:
        refuse_broken_text({name: value for name, value in keywords.items() if name not in ("api_key", "tokenizer")})
        self._defaults = BudgetDefaults(pick_options(keywords, ClientKeywords.__optional_keys__))
        self._source = os.fspath(source)
        self._is_url = isinstance(source, str) and is_url(source)
        self._model, self._api_key = keywords.get("model"), keywords.get("api_key")
        self._mode = keywords.get("mode", "steer")
        self._timeout = amount("timeout", keywords.get("timeout")) or 600
        markers = override(keywords.get("start"), keywords.get("end"), keywords.get("close"))
        self._hints = Hints(keywords.get("tokenizer"), markers)
        if self._mode not in get_args(Mode):
            raise refusal("mode", f"must be 'steer' or 'delegate'; got {self._mode!r}")
        for_servers = [name for name in ("model", "api_key", "tokenizer") if keywords.get(name)]
        if for_servers and not self._is_url:
            raise refusal(for_servers[0], f"is for a server, and {self._source!r} is not a URL")
        self._http: Http | None = None
        self._driver: Driver | None = None
        self._connecting = asyncio.Lock()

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

    async def connect(self) -> Driver:
        """Find the server, or read the model's files. What it returns is for thinkcap's own commands."""
        async with self._connecting:
            self._driver = self._driver or Driver(await self._find_upstream(), self._mode)
            return self._driver

    async def aclose(self) -> None:
        http, driver, self._http, self._driver = self._http, self._driver, None, None
        if driver:
            await driver.upstream.aclose()
        if http:
            await http.close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _find_upstream(self) -> Upstream:
        if not self._is_url:
            from thinkcap.upstreams.embedded.upstream import Embedded

            return await asyncio.to_thread(Embedded, self._source, self._hints.markers)
        self._http = self._http or Http(self._source, self._api_key, self._timeout)
        return await connect(self._http, self._hints, self._model)

    async def _run(self, request: Request, emit: Emit, handle: RequestHandle) -> None:
        driver = await self.connect()
        await driver.run(await driver.upstream.model(self._model), request, self._defaults, emit, handle)

    async def _run_batch(self, batch: Batch) -> None:
        await (await self.connect()).upstream.warm_up()  # A fault here is no one prompt's.
        await batch.run(self._reply)

    async def _reply(self, request: Request) -> Reply:
        driver = await self.connect()
        return await driver.reply(await driver.upstream.model(self._model), request, self._defaults, RequestHandle())
