"""TensorRT-LLM's PyTorch executor, as far as a logits processor can see it."""

import inspect
import pickle
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class SamplingParams:
    thinking_token_budget: Any = None
    max_tokens: int = 200
    end_id: int | None = None
    stop_token_ids: list[int] | None = None
    bad_token_ids: list[int] | None = None
    guided_decoding: Any = None
    logits_processor: Any = None


class TokenizerWrapper:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def encode(self, text, **options):
        return self.tokenizer.encode(text, **options)


class Request:
    """The overlap scheduler starts each step before the last one's token has reached the request."""

    def __init__(self, processors, prompt_ids, overlap=False, req_id=7):
        self._processors = processors if isinstance(processors, list) else [processors]
        self._prompt_ids, self._overlap, self._req_id = prompt_ids, overlap, req_id

    def process(self, output, scores, caught_up=False):
        shown = output[:-1] if self._overlap and not caught_up else output
        logits = torch.tensor(scores).view(1, 1, -1)
        for processor in self._processors:
            assert 4 <= len(inspect.signature(processor).parameters) <= 5
            processor(self._req_id, logits, [self._prompt_ids + shown], None, None)
        return logits[0, 0].numpy()


def sent_to_worker(processors):
    return pickle.loads(pickle.dumps(processors))
