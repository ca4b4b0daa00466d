"""What vLLM and SGLang share: token ids on the Completions route, and a place for thinkcap's plug-in."""

from typing import ClassVar

from thinkcap.chat.generation import NativeBudget
from thinkcap.core import Policy, UpstreamError
from thinkcap.engines._shared.plugin import PLUGIN_FEATURES, request_fields
from thinkcap.upstreams.servers.completions import Completions


class TokenServer(Completions):
    forwards_unlisted_names = _expects_ids = True
    _plugin_section: ClassVar[str]

    async def native_budget(self, policy: Policy, budget: int | None) -> NativeBudget:
        outcome = await self._chat_route.ask({self._plugin_section: {"thinking_budget": "probe"}, "max_tokens": 1})
        if not (isinstance(outcome, UpstreamError) and "thinkcap" in str(outcome)):
            return await super().native_budget(policy, budget)
        return NativeBudget({self._plugin_section: request_fields(policy, budget)}, PLUGIN_FEATURES, holds=True)
