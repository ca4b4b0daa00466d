"""TensorRT-LLM's server. It has no route that tokenises, and refuses any field that it does not know."""

import re
from typing import ClassVar

from thinkcap.chat.request import Json
from thinkcap.upstreams.base import LABELS, PROBE_HEADERS, Job
from thinkcap.upstreams.servers.completions import Completions
from thinkcap.upstreams.servers.learned import Learned
from thinkcap.upstreams.servers.limits import stated_in_refusal

_STATED_LIMIT = re.compile(r"(?:max_seq_len|max_num_tokens)\W{1,4}(\d+)")


class TrtllmServe(Completions):
    name, assumed = "trtllm-serve", Learned(token_ids=False, logprobs=False, chat_only_fields=("cache_salt",))
    forwards_unlisted_names = _expects_ids = True
    _ids_fields: ClassVar[Json] = {"detokenize": False}

    async def _probe_steering(self) -> None:
        """It lowers `max_tokens` to fit `max_seq_len` in silence, but names that when it refuses a longer prompt.

        Without chunked prefill it first refuses a prompt over `max_num_tokens`, and then takes one of just that length.
        """
        await super()._probe_steering()
        declared = self.model.context_tokens
        if declared and 0 < (limit := await self._limit_met_by(declared)) < declared:
            self._learn(context_tokens=await self._limit_met_by(limit) or declared)

    async def _limit_met_by(self, tokens: int) -> int:
        prompt = self.model.format.files.vocabulary.encode(b"7")[:1] * tokens
        body = {"model": self.card["id"], "prompt": prompt, "max_tokens": 1}
        return await stated_in_refusal(self.http.fetch("/v1/completions", body, PROBE_HEADERS), _STATED_LIMIT)

    def _passed(self, passed: Json, job: Job) -> Json:
        return {name: value for name, value in passed.items() if name not in LABELS}
