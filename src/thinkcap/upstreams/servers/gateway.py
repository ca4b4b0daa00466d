"""thinkcap's own gateway. It steers what it is sent, so it is given the options and its report is taken."""

from contextlib import suppress
from dataclasses import replace

from thinkcap.chat.generation import NativeBudget
from thinkcap.core import OPTIONS, UNLIMITED, Feature, Policy, UpstreamError
from thinkcap.upstreams.servers.chat_only import ChatOnly


class Gateway(ChatOnly):
    name = "thinkcap's gateway"

    async def answers(self) -> bool:
        with suppress(UpstreamError):
            return "upstreams" in await self.http.json("/ready", None, dict)
        return False

    async def _look_for_thought(self) -> None:
        """It is for the gateway to refuse a budget on a model that does not reason."""
        self.model = replace(self.model, reasons=not self.model.has_vocabulary)

    async def _read_slots(self) -> None:
        self._learn(is_billed=False, chat_token_ids=True)

    async def parses_reasoning(self) -> bool:
        return True

    async def native_budget(self, policy: Policy, budget: int | None) -> NativeBudget:
        """An option that was not set is left to the gateway's operator."""
        policy, default = replace(policy, budget=policy.ceiling) if policy.ceiling < UNLIMITED else policy, Policy()
        given = [name for name in OPTIONS if getattr(policy, name) != getattr(default, name)]
        return NativeBudget({OPTIONS[name].field: getattr(policy, name) for name in given}, ~Feature.NONE, holds=True)
