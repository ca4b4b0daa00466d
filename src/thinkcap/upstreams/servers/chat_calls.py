"""The half of a backend that serves requests on the server's own chat route."""

from collections.abc import Mapping

from thinkcap.chat.form import CONTINUE, merged
from thinkcap.chat.generation import (
    ChatRequest,
    NativeBudget,
)
from thinkcap.chat.request import Json, Request
from thinkcap.core import Policy
from thinkcap.models.model import Model
from thinkcap.upstreams.base import Cutting, Job, Receive, combine
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.chat_route import TINY_BUDGET, ChatRoute, ReceiveEvents
from thinkcap.upstreams.servers.chat_stream import read_chat_event
from thinkcap.upstreams.servers.shapes import ChatEvent


class ChatCalls:
    http: Http
    model: Model
    _chat_route: ChatRoute  # What probes have shown of it.

    def _own_cap(self, budget: int, message: str | None) -> NativeBudget:
        """The fields with which its chat route may keep a budget."""
        return NativeBudget({"thinking_token_budget": budget}, holds=True)

    async def native_budget(self, policy: Policy, budget: int | None) -> NativeBudget:
        if budget is None:
            return NativeBudget(features=self._own_cap(0, None).features)
        if why := await self._chat_route.why_not_capped(self._own_cap(TINY_BUDGET, None).fields):
            return NativeBudget(why_not=why)
        return self._own_cap(budget, policy.message)

    async def cutting(self) -> Cutting:
        return await self._chat_route.cutting()

    async def _chat(self, job: Job, call: ChatRequest, receive: Receive) -> bool:
        request, passed, vocabulary = job.request, job.upstream_fields(), job.model.format.files.vocabulary
        own = self._chat_fields(job.model, request) | self._constraint(job)
        if call.goes_on:  # Any prefill of the client's is now a part of ours.
            own = {name: value for name, value in own.items() if name not in CONTINUE}
        own = merged(own, await self._chat_route.fields(request, call, own["messages"]), call.budget.fields)
        for name, section in own.items():
            if isinstance(section, dict) and isinstance(passed.get(name), dict):
                own[name] = passed.pop(name) | section
        if request.logprobs is not None:
            own |= {"logprobs": True, "top_logprobs": request.logprobs}
        if request.token_ids:
            own["return_token_ids"] = True

        async def receive_each(events: list[Json]) -> bool:
            return all([await receive(read_chat_event(vocabulary, each)) for each in events])

        return await self._post_chat(combine(own, passed), job.headers, receive_each)

    async def _post_chat(self, body: Json, headers: Mapping[str, str], receive: ReceiveEvents) -> bool:
        ending = {"choices": [{"finish_reason": "stop"}]}  # Some hosts give no reason.
        return await self.http.stream("/v1/chat/completions", body, ChatEvent, headers, receive, ending)

    def _constraint(self, job: Job) -> Json:
        """The request's schema or grammar, for OpenAI's routes."""
        return job.request.constraint

    def _chat_fields(self, model: Model, request: Request) -> Json:
        """The part of a chat request that makes its prompt."""
        optional = {
            "tools": request.tools,
            "tool_choice": request.tools and request.tool_choice,
            "chat_template_kwargs": request.template_options,
        }
        fields = {"model": model.name, "messages": request.messages, **request.prompt_fields}
        if request.tools and request.parallel_tool_calls is not None:
            fields["parallel_tool_calls"] = request.parallel_tool_calls
        return fields | {name: value for name, value in optional.items() if value}
