"""onnxruntime-genai 0.18. What the real generator gets silently wrong is an assertion here."""

from types import SimpleNamespace

import numpy as np

from . import installed


class Model:
    """`scores(row, tokens)` gives the logits after all the tokens that a row has been fed."""

    def __init__(self, scores, eos_token_ids, pad_token_id):
        self.scores, self.eos_token_ids, self.pad_token_id = scores, list(eos_token_ids), pad_token_id


class GeneratorParams:
    def __init__(self, model, ngram_size=0, **search):
        self.ngram_size = ngram_size
        self._search = {"batch_size": 1, "max_length": 4096, "no_repeat_ngram_size": 0, "num_beams": 1, **search}

    def set_search_options(self, **search):
        self._search.update(search)

    def get_search_options(self):
        return {name: float(value) for name, value in self._search.items()}


class Generator:
    def __init__(self, model, params):
        search = params.get_search_options()
        self._model, self._speculates, self._max_length = model, params.ngram_size > 0, search["max_length"]
        self._rows = [[] for _ in range(int(search["batch_size"]))]
        self._ended = [False] * len(self._rows)
        self._logits = self._next_tokens = None
        self._last_action = None
        self.rewinds = 0

    def token_count(self):
        return len(self._rows[0])

    def get_sequence(self, row):
        return np.array(self._rows[row], np.int32)

    def get_next_tokens(self):
        return np.array(self._next_tokens, np.int32)

    def get_speculative_stats(self):
        return {"effective_k": 4 * self._speculates}

    def is_done(self):
        return all(self._ended) or self.token_count() >= self._max_length

    def append_tokens(self, tokens):
        if self.token_count() and len(self._rows) > 1:
            raise RuntimeError("a batch cannot be added to")
        unfed = self._last_action == "generate" and not self.is_done()
        assert not unfed, "the last sampled token would never go through the model"
        for row, new in zip(self._rows, np.reshape(tokens, (len(self._rows), -1)).tolist(), strict=True):
            row += new
        self._ended = [False] * len(self._rows)
        self._last_action, self._logits = "append", None

    def rewind_to(self, length):
        (row,) = self._rows
        del row[length:]
        self.rewinds += 1
        self._last_action, self._logits = "rewind", None

    def get_logits(self):
        assert not self.is_done(), "the EOS would go through the model but not into the sequence"
        if self._speculates and self._last_action == "generate":
            raise RuntimeError("no logits in the middle of a round")
        self._last_action = "logits"
        return self._computed().copy()

    def set_logits(self, logits):
        if self._logits is None:
            raise RuntimeError("no logits have been computed")
        self._logits = logits.copy()

    def generate_next_token(self):
        assert not self.is_done()
        best = self._computed()[:, 0].argmax(-1).tolist()
        pad = self._model.pad_token_id
        self._next_tokens = [pad if ended else token for ended, token in zip(self._ended, best, strict=True)]
        for row, token in enumerate(self._next_tokens):
            self._ended[row] |= token in self._model.eos_token_ids
        if not all(self._ended):  # The last EOS is left out of the sequence.
            for row, token in zip(self._rows, self._next_tokens, strict=True):
                row.append(token)
        self._last_action, self._logits = "generate", None

    def _computed(self):
        assert self._last_action != "rewind", "the token that was taken back would return"
        if self._logits is None:
            self._logits = np.array([[self._model.scores(n, row)] for n, row in enumerate(self._rows)], np.float32)
        return self._logits


def library(model=None):
    return installed(
        "onnxruntime_genai",
        Model=lambda folder: model,
        GeneratorParams=GeneratorParams,
        Generator=Generator,
        Tokenizer=lambda model: SimpleNamespace(eos_token_ids=model.eos_token_ids, pad_token_id=model.pad_token_id),
    )
