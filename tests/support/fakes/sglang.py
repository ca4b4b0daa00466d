"""Calls the plug-in as SGLang's tokenizer manager and scheduler do, with scripted models. SGLang is not needed."""

import asyncio
import json
import os
import sys
import weakref
from array import array
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from thinkcap.engines.sglang import register

from ..plugins import draft, environment, fork, stand_in_modules

CONTEXT_TOKENS = 512
_DEFAULT_PARAMS = {"max_new_tokens": 128, "custom_params": None, "beam_width": None}


class Req:
    """Under overlap scheduling, the latest step's tokens are `pending` and not yet in `output_ids`."""

    def __init__(self, tokenized, script):
        self.script, self.pending, self.grammar = script, [], None
        self.origin_input_ids, self.output_ids = tokenized.input_ids, array("q")
        self.sampling_params, self.custom_logit_processor = tokenized.sampling_params, tokenized.custom_logit_processor
        self.params = {**(self.sampling_params.custom_params or {}), "__req__": weakref.proxy(self)}


def stand_in(tokenizer, flag=True):
    """The modules that the plug-in hooks."""

    class TokenizerManager:
        max_req_len, num_reserved_tokens = CONTEXT_TOKENS, 0
        model_config = SimpleNamespace(hf_eos_token_id={tokenizer.eos_token_id}, vocab_size=len(tokenizer))

        def init_tokenizer_and_processor(self):
            self.tokenizer = tokenizer

        async def generate_request(self, obj, request=None):
            batch = obj.sampling_params if isinstance(obj.sampling_params, list) else [obj.sampling_params]
            for params in batch:
                yield self._create_tokenized_object(SimpleNamespace(**vars(obj) | {"sampling_params": params}))

        def _create_tokenized_object(self, obj):
            params = SimpleNamespace(**_DEFAULT_PARAMS | (obj.sampling_params or {}))
            return SimpleNamespace(**vars(obj) | {"input_ids": array("q", obj.input_ids), "sampling_params": params})

    class Scheduler:
        model_config = TokenizerManager.model_config

        def init_tokenizer(self):
            self.tokenizer = tokenizer

    options = SimpleNamespace(
        features=SimpleNamespace(enable_custom_logit_processor=flag), dllm=SimpleNamespace(dllm_algorithm=None)
    )
    return stand_in_modules(
        {
            "sglang.srt.managers.tokenizer_manager": {"TokenizerManager": TokenizerManager},
            "sglang.srt.managers.scheduler": {"Scheduler": Scheduler},
            "sglang.srt.runtime_context": {"get_exec": lambda: options},
            "sglang.srt.sampling.custom_logit_processor": {
                "CustomLogitProcessor": SimpleNamespace(supports_uncommitted_output_ids=False),
                "_cache_from_str": lambda json_str: _unpickle(json_str),
            },
        }
    )


def _unpickle(text):
    raise AssertionError(f"{text!r} would have been unpickled")


@contextmanager
def installed(modules, plugins="thinkcap", **settings):
    hidden = {name: sys.modules.get(name) for name in modules}
    sys.modules.update(modules)
    try:
        with environment(**settings), mock.patch.dict(os.environ, SGLANG_PLUGINS=plugins):
            register()
            yield modules["sglang.srt"]
    finally:
        for name, module in hidden.items():
            sys.modules.pop(name) if module is None else sys.modules.update({name: module})


@contextmanager
def server(tokenizer, drafts=0, flag=True, device="cpu", **settings):
    with installed(stand_in(tokenizer, flag), **settings) as srt:
        yield Server(srt, drafts, device)


class Server:
    def __init__(self, srt, drafts, device):
        self.requests = []
        self.load_processor = srt.sampling.custom_logit_processor._cache_from_str
        self._drafts, self._device = drafts, device
        self._manager = srt.managers.tokenizer_manager.TokenizerManager()
        self._manager.init_tokenizer_and_processor()
        srt.managers.scheduler.Scheduler().init_tokenizer()

    def tokenize(self, prompt, sampling_params=None, body=None, **fields):
        """What reaches the scheduler. `body` is the HTTP request as it was sent, unknown fields included."""
        fields = {"custom_logit_processor": None, "return_sampling_mask": False} | fields
        obj = SimpleNamespace(input_ids=prompt, sampling_params=sampling_params, **fields)
        sent = mock.AsyncMock(return_value=json.dumps(body).encode())
        http = body and SimpleNamespace(headers={"content-type": "application/json"}, body=sent)

        async def collect():
            return [tokenized async for tokenized in self._manager.generate_request(obj, http)]

        return asyncio.run(collect())

    def admit(self, prompt, script, max_tokens=200, body=None, **sampling_params):
        (tokenized,) = self.tokenize(prompt, {"max_new_tokens": max_tokens, **sampling_params}, body)
        self.requests.append(Req(tokenized, script))
        return self.requests[-1]

    def run(self):
        while self.requests:
            self.step()
            self.requests.reverse()

    def step(self, edit=None):
        """`edit` stands for the stages that come before ours."""
        trees = [self.draft_tree(request) for request in self.requests]
        rows = [(request, path) for request, tree in zip(self.requests, trees, strict=True) for path in tree]
        logits = torch.from_numpy(np.stack([fork(request.script, path).scores() for request, path in rows]))
        if edit:
            edit(logits)
        self.process(logits, trees)
        for request, tree, scores in zip(list(self.requests), trees, logits.chunk(len(trees)), strict=True):
            self._verify(request, tree, scores.numpy())

    def draft_tree(self, request):
        """Each row's path: the root, a decoy that ends the thought, and a chain of what the model would write."""
        if not self._drafts:
            return [[]]
        chain = draft(request.script, self._drafts)
        decoy = request.script.tokenizer.encode("</think>", add_special_tokens=False)[:1]
        return [[], decoy, *(chain[: depth + 1] for depth in range(self._drafts))]

    def process(self, logits, trees):
        rows = [(request, path) for request, tree in zip(self.requests, trees, strict=True) for path in tree]
        if engaged := [row for row, (request, _) in enumerate(rows) if request.custom_logit_processor]:
            chosen = [rows[row] for row in engaged]
            params = [{**req.params, "__uncommitted_output_ids__": req.pending + path} for req, path in chosen]
            processor = self.load_processor(chosen[0][0].custom_logit_processor)()
            logits[engaged] = processor(logits[engaged].to(self._device), params).cpu()

    def _verify(self, request, tree, logits):
        request.output_ids.extend(request.pending)
        request.pending = []
        while request.pending in tree:
            request.script.choose(logits[tree.index(request.pending)])
            request.pending.append(request.script.output[-1])
            if not request.script.goes_on(request.sampling_params.max_new_tokens):
                self.requests.remove(request)
                return
