"""Tokens in OpenAI's two forms of `logprobs`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from thinkcap.core import Token, Vocabulary
from thinkcap.session.request import Json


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


def _logprob(token: Token) -> float | None:
    """A forced token was certain. The report lists their positions."""
    return 0.0 if token.forced else token.logprob
