"""The one generation loop: it carries a session's calls to an upstream, and its events back."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import Begin, Emit, Event
from thinkcap.chat.form import schema_constraint
from thinkcap.chat.generation import Chunk, GenerateRequest, Prompt
from thinkcap.chat.history import fit_history
from thinkcap.chat.request import Json, Request
from thinkcap.client.prompts import chat_prompt
from thinkcap.client.reply import Reply, reply_from
from thinkcap.client.route import check_chat_route, choose_cap, refuse_uncarried
from thinkcap.core import BudgetError, Mode, RequestError, ThinkcapError, UpstreamError, refusal
from thinkcap.models.model import Model
from thinkcap.session.closes.early import AnswerNow
from thinkcap.session.delegation import Delegation
from thinkcap.session.open_thought import open_thought
from thinkcap.session.plan import Plan, make_plan, refuse_budget_on_plain_model
from thinkcap.session.session import Session
from thinkcap.session.tool_choice import as_prompted
from thinkcap.upstreams.base import Job, NativeBudget, StaleModelError, Upstream

log = logging.getLogger("thinkcap")

_LONG_PROMPT = 2048  # Tokens. Reading one that is all prefill takes a few milliseconds.

Result = TypeVar("Result")


@dataclass
class RequestHandle:
    """A handle on one request while it runs."""

    affinity: str = field(default_factory=lambda: secrets.token_hex(8))  # All its calls carry this, for a router.
    sessions: list[Session] = field(default_factory=list)
    delegated: bool = False
    close: AnswerNow = field(default_factory=AnswerNow)
    calls: int = 0  # Generating calls made so far.
    pauses: list[float] = field(default_factory=list)  # Seconds from a thought's last chunk to the first after its cut.
    is_large: bool = False  # Its messages are so many or so long that work on them leaves the event loop.
    _next_step: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def yield_to_others(self) -> None:
        """Choices become ready together. They take one step to a pass of the event loop, as a lone choice would."""
        async with self._next_step:
            await asyncio.sleep(0)

    def answer_now(self) -> None:
        if self.delegated:
            raise BudgetError("this request went to the upstream's own cap, which cannot close a thought early")
        self.close.requested = True


@dataclass(frozen=True)
class Driver:
    upstream: Upstream
    mode: Mode = "steer"

    async def run(
        self, model: Model, request: Request, defaults: BudgetDefaults, emit: Emit, handle: RequestHandle
    ) -> None:
        """If the model proves not to be what it was taken for before anything has been said, it begins again."""
        has_spoken = False

        async def emit_noting(events: list[Event]) -> None:
            nonlocal has_spoken
            has_spoken = has_spoken or any(not isinstance(event, Begin) for event in events)
            await emit(events)

        try:
            await self._run(model, request, defaults, emit_noting, handle)
        except StaleModelError:
            fresh = None if has_spoken else await self.upstream.model(model.name)
            if fresh is None or fresh.id != model.id:  # The rules were chosen by its id.
                raise
            await self._run(fresh, request, defaults, emit, handle)

    async def _run(
        self, model: Model, request: Request, defaults: BudgetDefaults, emit: Emit, handle: RequestHandle
    ) -> None:
        refuse_budget_on_plain_model(model, request)
        refuse_uncarried(request)
        request = await _in_thread_if(handle.is_large, _fitted, model, request)
        if not model.reasons and self.upstream.capabilities(model).chat:
            check_chat_route(self.upstream, model, request)
            await self._delegate(model, request, None, NativeBudget(), emit, handle)
            return
        plan = make_plan(model, defaults, request)
        if request.max_tokens:
            plan.max_tokens(prompt_tokens=0)  # Refuse what we can before any call, and before weights are fetched.
        if cap := await choose_cap(self.upstream, plan, "steer" if open_thought(request) else self.mode):
            handle.delegated = True
            await self._delegate(model, plan.request, plan, cap, emit, handle)
            return
        prompts = await self.prompts(plan)
        is_long = handle.is_large or request.n * sum(len(prompt.ids) for prompt in prompts) > _LONG_PROMPT
        handle.sessions = await _in_thread_if(
            is_long, _sessions, plan, prompts, handle, self.upstream.capabilities(model).schemas
        )
        await emit([Begin(model.name, model.format.files.vocabulary, prompts)])
        await together(
            self._steer(Job(model, plan.request, choice % request.n, handle.affinity), session, emit, handle)
            for choice, session in enumerate(handle.sessions)
        )

    async def reply(self, model: Model, request: Request, defaults: BudgetDefaults, handle: RequestHandle) -> Reply:
        events: list[Event] = []

        async def collect(more: list[Event]) -> None:
            events.extend(more)

        await self.run(model, request, defaults, collect, handle)
        return reply_from(events)

    async def count(self, model: Model, request: Request, defaults: BudgetDefaults) -> int:
        """The length of the prompt that `run` would send."""
        if request.has_media:
            raise refusal("messages", "hold an image, whose tokens thinkcap cannot count; leave it out")
        request = await asyncio.to_thread(_fitted, model, request)
        if model.reasons:
            return (await chat_prompt(self.upstream, make_plan(model, defaults, request))).tokens
        return (await self.upstream.chat_prompt(model, as_prompted(request))).tokens

    async def prompts(self, plan: Plan) -> list[Prompt]:
        if plan.request.messages:
            return [await chat_prompt(self.upstream, plan)]
        size = len(plan.model.format.files.vocabulary.pieces)
        lists = [prompt for prompt in plan.request.prompts if isinstance(prompt, list)]
        if await _in_thread_if(sum(map(len, lists)) > _LONG_PROMPT, any, (id_ >= size for ids in lists for id_ in ids)):
            raise refusal("prompt", f"holds an id outside the model's {size} tokens")
        return [await self.upstream.raw_prompt(plan.model, prompt) for prompt in plan.request.prompts]

    async def _steer(self, job: Job, session: Session, emit: Emit, handle: RequestHandle) -> None:
        arrivals = [0.0, 0.0]  # Of the last two chunks.
        cut_at, has_siblings = 0.0, len(handle.sessions) > 1

        async def receive(chunk: Chunk) -> bool:
            nonlocal cut_at
            arrivals[:] = arrivals[1], time.monotonic()
            if cut_at:
                handle.pauses.append(arrivals[1] - cut_at)
                cut_at = 0
            if has_siblings:
                await handle.yield_to_others()
            session.receive(chunk, now=arrivals[1])
            await emit(session.take_events())
            return session.wants_more

        ran_to_its_end, was_thinking = True, False
        while call := session.next_call():
            await emit(session.take_events())
            if not ran_to_its_end:
                await self.upstream.wait_after_cancel(job.model, arrivals[1] - arrivals[0])
            if has_siblings:
                await handle.yield_to_others()
            handle.calls += 1
            cut_at = arrivals[1] if was_thinking and not session.may_think else 0
            try:
                ran_to_its_end = await self.upstream.generate(*_with_schema(job, call), receive)
            except ThinkcapError as error:
                if _may_refuse_schema(error) and session.drop_schema():
                    log.warning("a tool's schema was refused, so its call is not guided: %s", error)
                elif call.greedy:
                    log.warning("a trial failed, and the thought goes on: %s", error)
                else:
                    raise
            session.end_call()
            was_thinking = session.may_think
        await emit(session.take_events())

    async def _delegate(
        self, model: Model, request: Request, plan: Plan | None, cap: NativeBudget, emit: Emit, handle: RequestHandle
    ) -> None:
        split = bool(plan) and not await self.upstream.parses_reasoning(model)
        await emit([begin := Begin(model.name, model.format.files.vocabulary)])

        async def one(choice: int) -> None:
            await handle.yield_to_others()
            handle.calls += 1
            delegation = Delegation(model, request, plan, choice, split, capped=cap.holds)

            async def receive(chunk: Json) -> bool:
                if ids := chunk.get("prompt_token_ids"):
                    begin.prompts = [Prompt(ids, len(ids))]
                await emit(delegation.receive(chunk))
                return not delegation.answer.over

            await self.upstream.chat(Job(model, request, choice, handle.affinity), cap, receive)
            await emit(delegation.finish())

        await together(map(one, range(request.n)))


def _with_schema(job: Job, call: GenerateRequest) -> tuple[Job, GenerateRequest]:
    """To an upstream, a tool call's schema is the request's `response_format`."""
    if call.schema is None:
        return job, call
    request = replace(job.request, constraint=schema_constraint(call.schema))
    return replace(job, request=request), replace(call, constrained=True)


def _may_refuse_schema(error: ThinkcapError) -> bool:
    """Servers answer a schema that they cannot compile with a 400, a 422 or a 500, which comes here as a 502."""
    return isinstance(error, RequestError) or (isinstance(error, UpstreamError) and error.status in (400, 422, 502))


def _sessions(plan: Plan, prompts: list[Prompt], handle: RequestHandle, schemas: bool) -> list[Session]:
    """Each prompt is read once, however many choices go on from it."""
    sessions: list[Session] = []
    for prompt in prompts:
        start = plan.start(prompt)
        for _ in range(plan.request.n):
            sessions.append(Session(plan, prompt, len(sessions), [handle.close], schemas, start))
    return sessions


async def _in_thread_if(takes_long: bool, work: Callable[..., Result], *arguments: object) -> Result:
    """In a thread if it takes long, so that other requests go on."""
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
