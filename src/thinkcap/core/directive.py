"""What an adapter must do to one row of logits."""

from dataclasses import dataclass

from thinkcap.core.errors import FormatError


@dataclass(frozen=True, eq=False)  # Hashed by identity, so adapters can cache their arrays cheaply.
class Directive:
    """At most one of `force`, `allow` and `ban` is set."""

    force: int | None = None
    allow: tuple[int, ...] = ()
    ban: tuple[int, ...] = ()
    # Before the ban, `heir` takes the best score among `eos` if that beats its own.
    heir: int | None = None
    eos: tuple[int, ...] = ()

    def permits(self, token: int) -> bool:
        if self.force is not None:
            return token == self.force
        return token in self.allow if self.allow else token not in self.ban

    def columns(self, width: int) -> tuple[list[int], list[int], list[int]]:
        """The ids to allow, ban and inherit from, for an output layer that may be narrower than the tokenizer."""
        if max(self.force or 0, self.heir or 0) >= width:
            raise FormatError(
                f"token {self.force or self.heir} is outside the model's {width} logits; use the model's own tokenizer"
            )
        allow = self.allow if self.force is None else (self.force,)
        allowed, banned, eos = ([token for token in ids if token < width] for ids in (allow, self.ban, self.eos))
        return allowed, banned, eos


LEAVE_ALONE = Directive()
