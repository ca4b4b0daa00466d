"""Carries a request to the upstream in one of the two modes, and its events back."""

import asyncio
import time
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from thinkcap.gateway.config import Config
from thinkcap.gateway.delegation import Delegation
from thinkcap.gateway.errors import HttpError, refusal
from thinkcap.gateway.events import Begin, Emit
from thinkcap.gateway.history import fit_history
from thinkcap.gateway.model import Model
from thinkcap.gateway.plan import Plan, make_plan
from thinkcap.gateway.request import Json, Request
from thinkcap.gateway.session import Chunk, Prompt, Session
from thinkcap.gateway.tool_choice import as_prompted, why_not_steered
from thinkcap.gateway.upstreams.base import Job, Upstream

Mode = Literal["steer", "delegate"]

# Events have no place for what these return, or they would undo the gateway's own stops and counts.
_UNCARRIED = {
    *("logprobs", "top_logprobs", "prompt_logprobs", "n_probs", "return_token_ids", "echo", "suffix", "audio"),
    *("use_beam_search", "ignore_eos", "min_tokens", "include_stop_str_in_output", "no_stop_trim", "stop_regex"),
    *("functions", "function_call", "truncate_prompt_tokens", "best_of", "n_cmpl"),
}


@dataclass(frozen=True)
class Relay:
    upstream: Upstream
    config: Config
    mode: Mode = "steer"

    async def run(self, model: Model, request: Request, affinity: str, emit: Emit) -> None:
        for name in _UNCARRIED.intersection(request.passed):
            if request.passed[name]:
                raise refusal(name, "cannot be carried through the gateway; leave it out, or ask the upstream directly")
        request = _fitted(model, request)
        if not model.reasons and self.upstream.has_chat:
            await self._delegate(model, request, None, affinity, emit)
            return
        plan = make_plan(model, self.config.rules(model.name), request)
        hindrance = why_not_steered(model, request)
        if hindrance and not self.upstream.has_chat:
            raise refusal("tools", f"cannot be served by {self.upstream.name}: {hindrance}")
        if request.messages and (self.mode == "delegate" or request.has_media or hindrance):
            await self._delegate(model, plan.request, plan, affinity, emit)
            return
        prompts = await self.prompts(plan)
        sessions = [Session(plan, prompts[choice // request.n], choice) for choice in range(len(prompts) * request.n)]
        await emit([Begin(model.name, sum(prompt.tokens for prompt in prompts))])
        jobs = (Job(model, plan.request, choice % request.n, affinity, plan.machine) for choice in range(len(sessions)))
        await _together(self._steer(job, session, emit) for job, session in zip(jobs, sessions, strict=True))

    async def count(self, model: Model, request: Request) -> int:
        """The length of the prompt that `run` would send."""
        if request.has_media:
            raise refusal("messages", "hold an image, whose tokens the gateway cannot count; leave it out")
        request = _fitted(model, request)
        if model.reasons:
            request = make_plan(model, self.config.rules(model.name), request).request
        return (await self.upstream.chat_prompt(model, as_prompted(request))).tokens

    async def prompts(self, plan: Plan) -> list[Prompt]:
        if plan.request.messages:
            return [await self.upstream.chat_prompt(plan.model, as_prompted(plan.request))]
        size = plan.machine.table.alphabet.size
        if any(max(prompt) >= size for prompt in plan.request.prompts if isinstance(prompt, list)):
            raise refusal("prompt", f"holds an id outside the model's {size} tokens")
        return [await self.upstream.raw_prompt(plan.model, prompt) for prompt in plan.request.prompts]

    async def _steer(self, job: Job, session: Session, emit: Emit) -> None:
        arrivals = [0.0, 0.0]

        async def receive(chunk: Chunk) -> bool:
            arrivals[:] = arrivals[1], time.monotonic()
            session.receive(chunk, now=arrivals[1])
            await emit(session.take_events())
            return session.listening

        call = session.next_call()
        while call:
            await emit(session.take_events())
            ran_to_its_end = await self.upstream.generate(job, call, receive)
            if session.listening:
                raise HttpError("the upstream's reply broke off", 502)
            call = session.next_call()
            if call and not ran_to_its_end:
                await self.upstream.wait_after_cancel(arrivals[1] - arrivals[0])
        await emit(session.take_events())

    async def _delegate(self, model: Model, request: Request, plan: Plan | None, affinity: str, emit: Emit) -> None:
        fields: Json = {}
        if plan:
            early = {"think_seconds": request.thinking.seconds, "confidence_margin": request.thinking.confidence_margin}
            for name in filter(early.get, early):
                raise refusal(name, "needs steer mode, but this request goes to the upstream's own cap; leave it out")
            if request.max_tokens:
                plan.max_tokens(prompt_tokens=0)
            fields = await self._cap_fields(plan)
        split = bool(plan) and not await self.upstream.parses_reasoning(model)
        await emit([Begin(model.name, 0)])

        async def one(choice: int) -> None:
            delegation = Delegation(model, request, plan, choice, split, capped=bool(fields))

            async def receive(chunk: Json) -> bool:
                await emit(delegation.receive(chunk))
                return not delegation.answer.over

            await self.upstream.chat(Job(model, request, choice, affinity), fields, receive)
            if not delegation.reason and not delegation.answer.over:
                raise HttpError("the upstream's reply broke off", 502)
            await emit(delegation.finish())

        await _together(map(one, range(request.n)))

    async def _cap_fields(self, plan: Plan) -> Json:
        try:
            return await self.upstream.cap_fields(plan)
        except HttpError as error:
            if error.status == 400 and (hindrance := why_not_steered(plan.model, plan.request)):
                raise refusal("tools", f"need the upstream's chat route, because {hindrance}; but {error}") from None
            raise


def _fitted(model: Model, request: Request) -> Request:
    return replace(request, messages=fit_history(request.messages, model.template_limits))


async def _together(work: Iterable[Coroutine[None, None, None]]) -> None:
    """If one fails, or the client leaves, none goes on."""
    first, *others = work
    if not others:
        return await first
    tasks = [asyncio.create_task(each) for each in (first, *others)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
