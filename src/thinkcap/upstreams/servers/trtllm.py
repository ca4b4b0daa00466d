"""TensorRT-LLM's server. It has no route that tokenises, and refuses any field that it does not know."""

from typing import ClassVar

from thinkcap.chat.request import Json
from thinkcap.upstreams.base import LABELS, Job
from thinkcap.upstreams.servers.completions import Completions
from thinkcap.upstreams.servers.learned import Learned


class TrtllmServe(Completions):
    name, assumed = "trtllm-serve", Learned(token_ids=False, logprobs=False)
    forwards_unlisted_names = _expects_ids = True
    _ids_fields: ClassVar[Json] = {"detokenize": False}

    def _passed(self, passed: Json, job: Job) -> Json:
        return {name: value for name, value in passed.items() if name not in LABELS}
