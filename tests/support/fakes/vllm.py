"""Calls the plug-in as vLLM's V2 model runner does, with scripted models. vLLM itself is not needed."""

import importlib
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from ..plugins import draft, fork, stand_in_modules
from ..script import Script

CONTEXT_TOKENS = 512


@cache
def plugin():
    """The module `thinkcap.engines.vllm`."""
    members = {
        "vllm.tokenizers": {"cached_tokenizer_from_config": None},
        "vllm.v1.worker.gpu.sample.logits_processor": {"LogitsProcessor": object},
    }
    modules = {} if find_spec("vllm") else stand_in_modules(members)
    sys.modules.update(modules)
    try:
        return importlib.import_module("thinkcap.engines.vllm")
    finally:
        for name in modules:
            del sys.modules[name]


def sampling_params(max_tokens=200, *, native=None, grammar=None, allowed_token_ids=None, **extra_args):
    """`grammar` is a function from the output so far to the ids that may follow, or to None for any."""
    return SimpleNamespace(
        max_tokens=max_tokens,
        extra_args=extra_args or None,
        thinking_token_budget=native,
        structured_outputs=grammar,
        allowed_token_ids=allowed_token_ids,
    )


@dataclass
class Request:
    prompt: list[int]
    script: Script
    params: SimpleNamespace
    engaged: bool = False
    prefilled: int = 0

    @property
    def tokens(self):
        return self.prompt + self.script.output


class Runner:
    def __init__(self, tokenizer, drafts=0, prefill_chunk=CONTEXT_TOKENS, slots=4, **parallel):
        self.requests = {}
        self._drafts, self._prefill_chunk, self._free = drafts, prefill_chunk, list(range(slots))
        self._states = SimpleNamespace(
            device=torch.device("cpu"),
            max_num_reqs=slots,
            vocab_size=len(tokenizer),
            all_token_ids=SimpleNamespace(gpu=torch.zeros(slots, CONTEXT_TOKENS, dtype=torch.int32)),
            prompt_len=SimpleNamespace(np=np.zeros(slots, dtype=np.int32)),
            prefill_len=SimpleNamespace(np=np.zeros(slots, dtype=np.int32)),
        )
        model = SimpleNamespace(
            hf_config=SimpleNamespace(to_dict=dict), try_get_generation_config=dict, max_model_len=CONTEXT_TOKENS
        )
        config = SimpleNamespace(
            model_config=model, parallel_config=SimpleNamespace(**parallel), num_speculative_tokens=drafts
        )
        with mock.patch.object(plugin(), "cached_tokenizer_from_config", lambda _: tokenizer):
            self.processor = plugin().ThinkingBudget(config, self._states)

    def admit(self, prompt, script, params):
        """Returns the slot. A script that has output already is one that was preempted."""
        self.processor.validate_params(params)
        slot, request = self._free.pop(), Request(prompt, script, params)
        self.requests[slot] = request
        self._states.prompt_len.np[slot], self._states.prefill_len.np[slot] = len(prompt), len(request.tokens)
        request.engaged = self.processor.add_request(slot, params)
        self._states.all_token_ids.gpu[slot, : len(request.tokens)] = torch.tensor(request.tokens)
        self.processor.apply_staged_writes()
        return slot

    def evict(self, slot):
        """The processor is told nothing."""
        self._free.append(slot)
        return self.requests.pop(slot)

    def run(self):
        while self.requests:
            self.step(sorted(self.requests, key=lambda slot: (slot + len(self.requests[slot].tokens)) % 3))

    def step(self, slots, edit=None):
        """One forward pass over `slots`, in that order. `edit` stands for the processors that come before ours."""
        rows = [(slot, *row) for slot in slots for row in self._rows(self.requests[slot])]
        row_slots, positions, tokens, scores = zip(*rows, strict=True)
        logits = torch.from_numpy(np.stack(scores))
        if edit:
            edit(logits)
        context = SimpleNamespace(
            expanded_idx_mapping=torch.tensor(row_slots),
            idx_mapping_np=np.array(slots, dtype=np.int32),
            input_ids=torch.tensor(tokens, dtype=torch.int32),
            pos=torch.tensor(positions),
        )
        if any(self.requests[slot].engaged for slot in slots):
            logits = self.processor.apply(logits, context)
        for slot in slots:
            own = context.expanded_idx_mapping == slot
            self._verify(slot, logits[own].numpy(), context.input_ids[own][1:].tolist())
        return logits

    def _rows(self, request):
        """(position, input token, scores) for each of a request's rows."""
        tokens, is_decoding = request.tokens, request.prefilled == len(request.tokens) - 1
        request.prefilled = min(request.prefilled + self._prefill_chunk, len(tokens))
        drafts = draft(request.script, self._drafts) if is_decoding else []
        for depth, token in enumerate([tokens[request.prefilled - 1], *drafts]):
            model = fork(request.script, drafts[:depth])
            scores, grammar = model.scores(), request.params.structured_outputs
            if grammar and (legal := grammar(model.output)) is not None:
                scores[~np.isin(np.arange(len(scores)), legal)] = -np.inf
            yield request.prefilled - 1 + depth, token, scores

    def _verify(self, slot, logits, drafts):
        request = self.requests[slot]
        if request.prefilled < len(request.tokens):
            return
        for scores, drafted in zip(logits, [*drafts, None], strict=True):
            request.script.choose(scores)
            if not request.script.goes_on(min(request.params.max_tokens, CONTEXT_TOKENS - len(request.prompt))):
                self.evict(slot)
                return
            if request.script.output[-1] != drafted:
                break
        request.prefilled = len(request.tokens) - 1
