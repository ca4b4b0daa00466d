"""What vLLM and SGLang share: token ids on the Completions route, and a place for thinkcap's plug-in."""

from dataclasses import replace
from typing import ClassVar

from thinkcap.chat.generation import GenerateRequest
from thinkcap.core import MAX_CHAR_TOKENS, UpstreamError
from thinkcap.engines._shared.plugin import PLUGIN_FEATURES, request_fields
from thinkcap.session.plan import Plan
from thinkcap.upstreams.base import Job, NativeBudget, Receive
from thinkcap.upstreams.servers.completions import Completions


class TokenServer(Completions):
    forwards_unlisted_names = _expects_ids = True
    _plugin_section: ClassVar[str]

    async def generate(self, job: Job, call: GenerateRequest, receive: Receive) -> bool:
        """The count of cached tokens comes only at a call's end, so the first call stops before a cut can cancel it."""
        if self._counts_cached and call.steering and not call.generated:
            machine, state, _ = call.steering
            window = machine.policy.landing_window(state.budget)
            if MAX_CHAR_TOKENS <= window < call.max_tokens == machine.tokens_to_cut(state):
                call = replace(call, max_tokens=call.max_tokens - window)
        return await super().generate(job, call, receive)

    async def _cap(self, plan: Plan) -> NativeBudget:
        outcome = await self._chat_route.ask({self._plugin_section: {"thinking_budget": "probe"}, "max_tokens": 1})
        if not (isinstance(outcome, UpstreamError) and "thinkcap" in str(outcome)):
            return await super()._cap(plan)
        fields = request_fields(plan.machine.policy, plan.delegated_budget)
        return NativeBudget({self._plugin_section: fields}, PLUGIN_FEATURES, holds=True)
