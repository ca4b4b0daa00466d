"""A scripted model: it says what it wants to say, as far as it is let."""

import json
import random
from collections import deque
from pathlib import Path

import numpy as np

from .toy import WORDS, encode


def run_on(words=400):
    """Reasoning with no sentence end and no repeats, one token to a word."""
    return "".join(f" {word}" for word in random.Random(0).choices(WORDS, k=words))


class Script:
    """Its next three wishes score highest in turn, so it skips one that is banned.

    Once `end` has been written against its wishes, it goes on with `after_close` instead.
    """

    def __init__(self, tokenizer, wants, after_close=None, end="</think>"):
        self.tokenizer = tokenizer
        self.output = []
        self._wishes = deque(encode(tokenizer, wants))
        self._after_close, self._end = after_close, end
        self._overruled_at = None
        self._eos_token_ids = json.loads(Path(tokenizer.name_or_path, "generation_config.json").read_text())[
            "eos_token_id"
        ]

    def serve(self, call):
        """Goes on from a session's call, as an upstream would."""
        for token in call.generated:
            self.accept(token)
        while self.goes_on(len(call.generated) + call.max_tokens):
            scores = self.scores()
            scores[list(call.ban)] = -100
            if call.penalty:
                scores[list(call.penalty.ids)] -= call.penalty.amount
            self.choose(scores)

    def goes_on(self, max_tokens):
        ended = self.output and self.output[-1] in self._eos_token_ids
        return bool(self._wishes) and not ended and len(self.output) < max_tokens

    @property
    def text(self):
        return self.tokenizer.decode(self.output)

    def scores(self, width=None):
        scores = np.zeros(width or len(self.tokenizer), dtype=np.float32)
        for rank, token in reversed(list(enumerate(self._nearest()))):
            scores[token] = 20 - 5 * rank
        return scores

    def choose(self, scores):
        """Decode greedily from scores that any sampler could use."""
        assert np.isfinite(scores.max()), "no finite best score"
        self.accept(int(scores.argmax()))

    def accept(self, token):
        self.output.append(token)
        nearest = self._nearest()
        if token in nearest:
            for _ in range(nearest.index(token) + 1):
                self._wishes.popleft()
        elif self._overruled_at is None:
            self._overruled_at = len(self.output) - 1
        overruled = self._overruled_at is not None and self.output[max(self._overruled_at - 3, 0) :]
        if self._after_close and overruled and self._end in self.tokenizer.decode(overruled):
            self._wishes, self._after_close = deque(encode(self.tokenizer, self._after_close)), None

    def _nearest(self):
        return [self._wishes[n] for n in range(min(3, len(self._wishes)))]
