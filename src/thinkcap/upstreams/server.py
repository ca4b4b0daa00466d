"""What all HTTP upstreams share: an OpenAI chat route, and a stream of chunks to read."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable
from functools import reduce

from thinkcap.session.call import Chunk
from thinkcap.session.request import Json, Request
from thinkcap.upstreams.base import Cap, Hints, Job, Receive, Upstream, combine
from thinkcap.upstreams.http import Http


class Server(Upstream):
    def __init__(self, http: Http, hints: Hints, listing: list[Json]) -> None:
        self.http = http
        self._hints = hints
        self._listing = listing

    @abstractmethod
    async def load(self) -> None:
        """Learn what is needed before the first request."""

    async def cards(self) -> list[Json]:
        return read_cards(await self.http.json("/v1/models"))

    async def chat(self, job: Job, cap: Cap, receive: Callable[[Json], Awaitable[bool]]) -> None:
        request, passed = job.request, job.passed()
        own = chat_fields(job.model.name, request) | request.constraint | cap.fields
        for name, section in cap.fields.items():
            if isinstance(section, dict) and isinstance(passed.get(name), dict):
                own[name] = passed.pop(name) | section
        if request.logprobs is not None:
            own |= {"logprobs": True, "top_logprobs": request.logprobs}
        if request.token_ids:
            own["return_token_ids"] = True
        own |= {"stream": True, "stream_options": {"include_usage": True}}
        if request.max_tokens:
            own["max_tokens"] = request.max_tokens

        async def receive_each(objects: list[Json]) -> bool:
            return all([await receive(each) for each in objects])

        await self.http.stream("/v1/chat/completions", combine(own, passed), job.affinity, receive_each)

    async def _generate(self, job: Job, path: str, body: Json, read: Callable[[Json], Chunk], receive: Receive) -> bool:
        """The events that arrive together make one chunk."""
        last: Chunk | None = None

        async def receive_together(events: list[Json]) -> bool:
            nonlocal last
            chunk = reduce(_joined, map(read, events), last or Chunk([]))
            last = chunk if chunk.end else None  # The usage follows it, so it waits for the end of the stream.
            return last is not None or await receive(chunk)

        await self.http.stream(path, body, job.affinity, receive_together)
        if last:
            await receive(last)
        return last is not None


def _joined(earlier: Chunk, later: Chunk) -> Chunk:
    if not earlier.end:
        earlier.tokens.extend(later.tokens)
    ending = earlier if earlier.end else later
    return Chunk(
        earlier.tokens,
        ending.end,
        ending.eos,
        prompt_tokens=later.prompt_tokens or earlier.prompt_tokens,
        cached_tokens=earlier.cached_tokens if later.cached_tokens is None else later.cached_tokens,
        timings=later.timings or earlier.timings,
    )


def read_cards(listing: object) -> list[Json]:
    cards = listing.get("data") if isinstance(listing, dict) else None
    return [card for card in cards if isinstance(card, dict) and "id" in card] if isinstance(cards, list) else []


def chat_fields(model: str, request: Request) -> Json:
    """The part of a chat request that makes its prompt."""
    optional = {
        "tools": request.tools,
        "tool_choice": request.tools and request.tool_choice,
        "chat_template_kwargs": request.template_options,
    }
    fields = {"model": model, "messages": request.messages, **request.prompt_fields}
    if request.tools and request.parallel_tool_calls is not None:
        fields["parallel_tool_calls"] = request.parallel_tool_calls
    return fields | {name: value for name, value in optional.items() if value}
