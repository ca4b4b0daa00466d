"""Tokens in OpenAI's forms of `logprobs`. Ollama uses the chat's."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from thinkcap.chat.request import Json
from thinkcap.core import Token, Vocabulary


@dataclass(frozen=True)
class LogprobsWriter:
    vocabulary: Vocabulary
    candidates: int
    by_id: bool = False  # vLLM's `return_tokens_as_token_ids`.

    def chat(self, tokens: Sequence[Token]) -> list[Json]:
        return [
            self._entry(token.id, self.vocabulary.piece(token.id), _logprob(token))
            | {"top_logprobs": [self._entry(*each) for each in token.top_logprobs[: self.candidates]]}
            for token in tokens
        ]

    def scored(self, tokens: Sequence[Token]) -> list[Json]:
        """Drops unscored tokens, for APIs that allow no null. llama.cpp scores only a character's last token."""
        return [entry for entry in self.chat(tokens) if entry["logprob"] is not None]

    def completions(self, tokens: Sequence[Token], offset: int) -> Json:
        """`offset` is the length of the tokens before these."""
        entries = self.chat(tokens)
        names = [entry["token"] for entry in entries]
        return {
            "tokens": names,
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{each["token"]: each["logprob"] for each in (*e["top_logprobs"], e)} for e in entries],
            "text_offset": [*accumulate(map(len, names), initial=offset)][:-1],
        }

    def _entry(self, token: int | None, piece: bytes, logprob: float | None) -> Json:
        name = f"token_id:{token}" if self.by_id and token is not None else piece.decode(errors="replace")
        return {"token": name, "logprob": logprob, "bytes": [*piece]} | ({} if token is None else {"id": token})


class AnswerTokens:
    """Picks out the tokens that spell the answer's text, from among those of the thought, the markers and the calls."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._waiting: deque[Token] = deque()
        self._text = bytearray()  # What has been shown, and has no token yet.
        self._begun = False

    def add(self, token: Token) -> None:
        if not token.thinking and not token.forced:  # A drafted call's tokens are marked as thought only later.
            self._waiting.append(token)

    def spelling(self, text: str) -> list[Token]:
        """Returns the tokens that this much more of the text completes."""
        self._text += text.encode()
        tokens = []
        while self._waiting and self._text:
            piece = self._vocabulary.piece(self._waiting[0].id)
            if not self._begun and not self._text.startswith(piece):
                piece = piece.lstrip()  # An answer is shown without its leading space.
            if len(piece) > len(self._text) and piece.startswith(self._text):
                break
            token = self._waiting.popleft()
            if piece and not token.thinking and self._text.startswith(piece):
                del self._text[: len(piece)]
                self._begun = True
                tokens.append(token)
        return tokens


def _logprob(token: Token) -> float | None:
    """A forced token was certain. The report lists their positions."""
    return 0.0 if token.forced else token.logprob
