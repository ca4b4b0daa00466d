"""Reads a step's log-probabilities in OpenAI's chat form, which llama.cpp and Ollama use on their own routes too."""

from collections.abc import Iterable, Mapping
from typing import Any

from thinkcap.core import Candidate, Token, Vocabulary


def read_step(step: Mapping[str, Any], vocabulary: Vocabulary) -> list[Token]:
    """One token, unless the step has no id and its text takes several to spell. The first gets the figures."""
    chosen = _candidate(step, vocabulary)
    top = best_first(_candidate(each, vocabulary) for each in step.get("top_logprobs") or ())
    ids = vocabulary.encode(chosen.piece) if chosen.id is None else [chosen.id]
    return [Token(first, chosen.logprob, top_logprobs=top) for first in ids[:1]] + [*map(Token, ids[1:])]


def best_first(candidates: Iterable[Candidate]) -> tuple[Candidate, ...]:
    return tuple(sorted(candidates, key=lambda candidate: -candidate.logprob))


def _candidate(entry: Mapping[str, Any], vocabulary: Vocabulary) -> Candidate:
    if (token := entry.get("id")) is not None:  # Control tokens come with no text.
        return Candidate(token, vocabulary.piece(token), entry["logprob"])
    return Candidate(None, bytes(entry.get("bytes") or entry.get("token", "").encode()), entry["logprob"])
