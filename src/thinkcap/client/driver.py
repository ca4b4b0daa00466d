"""Takes a request from its plan to a loop for each of its choices."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import Begin, Emit
from thinkcap.chat.generation import ChatWay, NativeBudget, Prompt
from thinkcap.chat.history import fit_history
from thinkcap.chat.images import prompt_text, without_media
from thinkcap.chat.request import Request
from thinkcap.client.choice import ChoiceLoop
from thinkcap.client.endpoint import Endpoint
from thinkcap.client.handle import RequestHandle
from thinkcap.client.prompts import chat_prompt, raw_prompt
from thinkcap.client.route import Route, choose_chat_way, choose_route, fit_to_steering, why_media_is_not_steered
from thinkcap.core import refusal
from thinkcap.models.model import Model
from thinkcap.models.tool_choice import as_prompted
from thinkcap.session.chat_session import ChatSession
from thinkcap.session.closes.early import AnswerWithin, EarlyClose
from thinkcap.session.plan import Plan, make_plan
from thinkcap.session.reply_form import as_warm_up, in_form_asked
from thinkcap.session.session import Session
from thinkcap.upstreams.base import Job

_LONG_PROMPT = 2048  # Tokens. Reading one that is all prefill takes a few milliseconds.

Result = TypeVar("Result")


@dataclass(frozen=True)
class Driver:
    """One attempt at a request. `model` is as `endpoint` serves it, and any of `endpoints` may finish the reply."""

    endpoints: Sequence[Endpoint]
    endpoint: Endpoint
    model: Model
    defaults: BudgetDefaults
    handle: RequestHandle

    async def run(self, request: Request, emit: Emit) -> None:
        if request.max_tokens == 0:
            request, defaults, emit = as_warm_up(request, self.defaults, emit)
            await replace(self, defaults=defaults).run(request, emit)
            return
        model, upstream, self.handle.priority = self.model, self.endpoint.upstream, request.priority
        request = await _in_thread_if(self.handle.is_large, _fitted, model, request)
        emit = in_form_asked(model, request, emit)
        route = choose_route(model, request, self.defaults, upstream.capabilities(model), self.endpoint.mode)
        steered = route is Route.STEER
        plan = make_plan(model, self.defaults, request, steered) if model.reasons or steered else None
        if plan and request.max_tokens:
            plan.max_tokens(prompt_tokens=0)  # Refuse what we can before any call, and before weights are fetched.
        if plan and steered:
            await self._steer(await fit_to_steering(upstream, plan, self.defaults), emit)
        else:
            await self._chat(plan.request if plan else request, plan, emit)

    async def count(self, request: Request) -> int:
        """The length of the prompt that `run` would send."""
        if why_media_is_not_steered(request, self.endpoint.upstream.capabilities(self.model)):
            request = replace(request, messages=without_media(request.messages))  # Only its server knows their size.
        request = await asyncio.to_thread(_fitted, self.model, request)
        if not self.model.has_vocabulary:
            return await asyncio.to_thread(lambda: self.model.count(prompt_text(request)))
        if self.model.reasons:
            plan = make_plan(self.model, self.defaults, request, steered=True)
            return (await chat_prompt(self.endpoint.upstream, plan)).tokens
        return (await self.endpoint.upstream.chat_prompt(self.model, as_prompted(request))).tokens

    async def _steer(self, plan: Plan, emit: Emit) -> None:
        prompts, handle = await self._prompts(plan), self.handle
        loops = self._loops(plan.request, len(prompts), emit)
        is_long = handle.is_large or plan.request.n * sum(len(prompt.last_ids) for prompt in prompts) > _LONG_PROMPT
        handle.sessions = await _in_thread_if(is_long, self._sessions, plan, prompts, loops)
        await emit([Begin(self.model.name, self.model.format.files.vocabulary, prompts)])
        await together(map(ChoiceLoop.run, loops, handle.sessions))

    async def _chat(self, request: Request, plan: Plan | None, emit: Emit) -> None:
        way, handle = ChatWay("delegate", NativeBudget()), self.handle
        if plan:
            way = await choose_chat_way(self.endpoint.upstream, plan, self.defaults, self.endpoint.mode)
        handle.delegated = plan is not None and not way.cuts
        await emit([begin := Begin(self.model.name, self.model.format.files.vocabulary)])
        loops = self._loops(request, 1, emit)
        sessions = [
            ChatSession(begin, self.model, request, plan, choice, way, self._closes(plan, loop) if plan else ())
            for choice, loop in enumerate(loops)
        ]
        handle.sessions = sessions if way.cuts else []
        await together(map(ChoiceLoop.run, loops, sessions))

    async def _prompts(self, plan: Plan) -> list[Prompt]:
        if plan.request.messages:
            return [await chat_prompt(self.endpoint.upstream, plan)]
        size = len(plan.model.format.files.vocabulary.pieces)
        if any(max(prompt) >= size for prompt in plan.request.prompts if isinstance(prompt, list)):
            raise refusal("prompt", f"holds an id outside the model's {size} tokens")
        return [await raw_prompt(self.endpoint.upstream, plan, prompt) for prompt in plan.request.prompts]

    def _loops(self, request: Request, prompts: int, emit: Emit) -> list[ChoiceLoop]:
        job = Job(self.model, request, 0, self.handle.affinity, carried_headers=self.handle.headers)
        jobs = (replace(job, sibling=sibling) if sibling else job for sibling in [*range(request.n)] * prompts)
        return [ChoiceLoop(self.endpoints, self.endpoint, job, self.handle, emit) for job in jobs]

    def _sessions(self, plan: Plan, prompts: list[Prompt], loops: list[ChoiceLoop]) -> list[Session]:
        """Each prompt is read once, however many choices go on from it."""
        starts, n = [*map(plan.start, prompts)], plan.request.n
        can = self.endpoint.upstream.capabilities(self.model)
        return [
            Session(
                plan,
                prompts[choice // n],
                choice,
                self._closes(plan, loop),
                schemas=can.schemas,
                start=starts[choice // n],
                steers_itself=can.steers_itself,
            )
            for choice, loop in enumerate(loops)
        ]

    def _closes(self, plan: Plan, loop: ChoiceLoop) -> list[EarlyClose]:
        loop.answer_within = plan.machine.policy.answer_within
        return [self.handle.close] if loop.answer_within is None else [self.handle.close, AnswerWithin(loop.closes_at)]


async def _in_thread_if(takes_long: bool, work: Callable[..., Result], *arguments: object) -> Result:
    """So that other requests go on."""
    return await asyncio.to_thread(work, *arguments) if takes_long else work(*arguments)


def _fitted(model: Model, request: Request) -> Request:
    return replace(request, messages=fit_history(request.messages, model.template_limits))


async def together(work: Iterable[Coroutine[None, None, None]]) -> None:
    """If one fails, or the caller leaves, none goes on."""
    coroutines = [*work]
    if len(coroutines) == 1:
        return await coroutines[0]
    tasks = [*map(asyncio.create_task, coroutines)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
