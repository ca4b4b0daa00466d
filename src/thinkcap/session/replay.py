"""Makes a call under a grammar again after a fault, since no server can take a grammar up in the middle."""

from collections import deque
from collections.abc import Iterable

from thinkcap.core import Token, UpstreamError


class Replay:
    """The client may have seen the tokens that came before the fault, so the call must begin with them again."""

    def __init__(self, kept: Iterable[Token] = ()) -> None:
        self._expected = deque(token.id for token in kept)

    def new_tokens(self, tokens: list[Token], ends: bool) -> list[Token]:
        if not self._expected:
            return tokens
        repeated = min(len(self._expected), len(tokens))
        if any(token.id != self._expected.popleft() for token in tokens[:repeated]) or (ends and self._expected):
            raise UpstreamError(
                "the upstream failed inside an answer under a schema, and then wrote another; try again"
            )
        return tokens[repeated:]
