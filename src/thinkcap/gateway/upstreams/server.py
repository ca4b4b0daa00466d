"""What all HTTP upstreams share: an OpenAI chat route, and a stream of chunks to read."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import repeat
from math import inf

from thinkcap.formats.probing import Block
from thinkcap.gateway.plan import Plan
from thinkcap.gateway.request import Json, Request
from thinkcap.gateway.session import Chunk
from thinkcap.gateway.upstreams.base import Job, Upstream, combine
from thinkcap.gateway.upstreams.client import Client


@dataclass(frozen=True)
class Hints:
    """What the operator knows better than the upstream."""

    tokenizer: str | None = None
    markers: Block | None = None


class Server(Upstream):
    def __init__(self, client: Client, hints: Hints, listing: list[Json]) -> None:
        self.client = client
        self._hints = hints
        self._listing = listing

    @abstractmethod
    async def load(self) -> None:
        """Learn what is needed before the first request."""

    async def chat(self, job: Job, cap_fields: Json, receive: Callable[[Json], Awaitable[bool]]) -> None:
        request, passed = job.request, dict(job.passed)
        for name, section in cap_fields.items():
            if isinstance(section, dict) and isinstance(passed.get(name), dict):
                cap_fields = cap_fields | {name: passed.pop(name) | section}
        own = chat_fields(job.model.name, request) | request.constraint | cap_fields
        own |= {"stream": True, "stream_options": {"include_usage": True}}
        if request.max_tokens:
            own["max_tokens"] = request.max_tokens

        async def receive_each(objects: list[Json]) -> bool:
            return all([await receive(each) for each in objects])

        await self.client.stream("/v1/chat/completions", combine(own, passed), job.affinity, receive_each)

    async def _generate(
        self,
        job: Job,
        path: str,
        body: Json,
        read: Callable[[Json], Chunk],
        receive: Callable[[Chunk], Awaitable[bool]],
    ) -> bool:
        ended = False

        async def receive_together(objects: list[Json]) -> bool:
            nonlocal ended
            tokens: list[int] = []
            for each in objects:
                if not ended:
                    chunk = read(each)
                    tokens += chunk.tokens
                    if chunk.gaps or chunk.end or each is objects[-1]:
                        gaps = [*repeat(inf, len(tokens) - len(chunk.gaps)), *chunk.gaps] if chunk.gaps else ()
                        ended = chunk.end is not None
                        wanted = await receive(chunk._replace(tokens=tokens, gaps=gaps))
                        tokens = []
            return ended or wanted  # Reading a finished reply to its end keeps the connection for the next call.

        await self.client.stream(path, body, job.affinity, receive_together)
        return ended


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


def budget_in_force(plan: Plan) -> int | None:
    return plan.machine.report(plan.machine.start([], plan.request.max_tokens)).budget
