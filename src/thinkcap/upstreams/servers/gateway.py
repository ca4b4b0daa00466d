"""thinkcap's own gateway. It steers what it is sent, so it is given the options and its report is taken."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from thinkcap.chat.defaults import DEFAULT_EFFORTS
from thinkcap.chat.generation import ChatRequest, NativeBudget
from thinkcap.core import OPTIONS, UNLIMITED, Fault, Feature, Policy, UpstreamError
from thinkcap.upstreams.base import Job, Receive, log
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.chat_only import ChatOnly

_BUDGET = OPTIONS["budget"].field


@dataclass(frozen=True)
class _Options(NativeBudget):
    has_ceiling: bool = False


class Gateway(ChatOnly):
    name = "thinkcap's gateway"

    async def _look_for_thought(self) -> None:
        """It is for the gateway to refuse a budget on a model that does not reason."""
        self.model = replace(self.model, reasons=not self.model.has_vocabulary)

    async def _read_slots(self) -> None:
        self._learn(is_billed=False, chat_token_ids=True)

    async def parses_reasoning(self) -> bool:
        return True

    async def native_budget(self, policy: Policy, budget: int | None) -> NativeBudget:
        """An option that was not set is left to the gateway's operator."""
        has_ceiling, default = policy.max_budget not in (None, -1), Policy()
        policy = replace(policy, budget=policy.ceiling) if policy.ceiling < UNLIMITED else policy
        given = [name for name in OPTIONS if getattr(policy, name) != getattr(default, name)]
        fields = {OPTIONS[name].field: getattr(policy, name) for name in given}
        return _Options(fields, ~Feature.NONE, holds=True, has_ceiling=has_ceiling)

    async def _chat(self, job: Job, call: ChatRequest, receive: Receive) -> bool:
        """An effort goes by its name, since the gateway's operator says what it is worth."""
        if isinstance(own := call.budget, _Options):
            thinking, fields = job.request.thinking, dict(own.fields)
            if thinking.enabled:
                fields["enable_thinking"] = True
            if thinking.effort:
                fields["reasoning_effort"] = thinking.effort
                is_usual = thinking.budget is None and fields.get(_BUDGET) == DEFAULT_EFFORTS[thinking.effort]
                if is_usual and not own.has_ceiling:
                    del fields[_BUDGET]
            call = replace(call, budget=replace(own, fields=fields))
        try:
            return await super()._chat(job, call, receive)
        except UpstreamError as error:
            if error.kind is not Fault.UNAUTHORISED:
                raise
            why = f"the gateway refused this key for {job.model.name!r}; /v1/models lists the models that a key may use"
            raise UpstreamError(why, kind=error.kind, settings=error.settings) from None


async def is_gateway(http: Http) -> bool:
    """Its cards are those of the server behind it. /ready names its upstreams even while they are down."""
    with suppress(UpstreamError, msgspec.DecodeError, UnicodeDecodeError):
        async with http.open("GET", "/ready", None) as reply:
            page = await asyncio.wait_for(reply.read(), http.stall_seconds)
        return "upstreams" in msgspec.json.decode(page, type=dict)
    return False


async def close_thought(http: Http, request_id: str) -> None:
    """If it cannot be closed, the reply goes on, since to raise would be to lose it."""
    try:
        reply = await http.json("/v1/chat/completions/control", {"id": request_id, "action": "reasoning_end"}, dict)
    except UpstreamError as error:
        reply = {"message": str(error)}
    if not reply.get("success"):
        log.warning("the gateway did not close the thought: %s", reply.get("message"))
