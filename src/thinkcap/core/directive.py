"""What an adapter must do to one row of logits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from thinkcap.core.errors import FormatError

# What a step's scores showed, which its token alone cannot. An adapter hands the hint back with the token.
NO_HINT, WANTED_EOS, CONFIDENT = range(3)


class ConfidenceExit(NamedTuple):
    """A model that is confident about `marker` gets `force` in place of the directive."""

    marker: int
    margin: float
    force: int


class Penalty(NamedTuple):
    """These tokens' scores are lowered by `amount`."""

    ids: tuple[int, ...]
    amount: float


def is_confident(gap: Any, margin: Any) -> Any:
    """`gap` is the best score less the end marker's. With none, the model is closing by itself."""
    return (gap > 0) & (gap <= margin)


@dataclass(frozen=True, eq=False)  # Hashed by identity, so adapters can cache their arrays cheaply.
class Directive:
    """At most one of `force`, `allow` and `ban` is set.

    A row keeps a token to sample, whatever other processors did to it. A forced token scores 0. Allowed tokens keep
    their scores, or all score 0 if none has one. A ban that would leave nothing is not applied.
    """

    force: int | None = None
    allow: tuple[int, ...] = ()
    ban: tuple[int, ...] = ()
    # Before the ban, `eos_redirect` takes the best score among `eos` if that beats its own.
    eos_redirect: int | None = None
    eos: tuple[int, ...] = ()
    exit: ConfidenceExit | None = None
    penalty: Penalty | None = None

    def permits(self, token: int) -> bool:
        if self.force is not None:
            return token == self.force
        return token in self._listed if self.allow else token not in self._listed

    @cached_property
    def _listed(self) -> frozenset[int]:
        """Near a cut, either list can hold thousands of tokens."""
        return frozenset(self.allow or self.ban)

    def columns(self, width: int) -> tuple[list[int], list[int], list[int]]:
        """The ids to allow, ban and inherit from, for an output layer that may be narrower than the tokenizer."""
        if max(self.force or 0, self.eos_redirect or 0) >= width:
            token = self.force or self.eos_redirect
            raise FormatError(f"token {token} is outside the model's {width} logits; use the model's own tokenizer")
        allow = self.allow if self.force is None else (self.force,)
        allowed, banned, eos = ([token for token in ids if token < width] for ids in (allow, self.ban, self.eos))
        return allowed, banned, eos

    def penalised(self, width: int) -> list[int]:
        return [token for token in (self.penalty.ids if self.penalty else ()) if token < width]


LEAVE_ALONE = Directive()
