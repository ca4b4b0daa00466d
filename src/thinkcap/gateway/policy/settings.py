"""All that the operator has set. A request sees one snapshot of it, and a reload makes another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from thinkcap.client.endpoint import Endpoint
from thinkcap.core import BudgetError
from thinkcap.gateway.dialects.openai.reply import ReasoningField
from thinkcap.gateway.policy.access import PassThrough
from thinkcap.gateway.policy.config import Config, Source
from thinkcap.gateway.policy.keys import Key


@dataclass(frozen=True)
class Settings:
    config: Config
    sources: Sequence[Source]
    flagged_keys: Sequence[Key] = ()
    max_concurrency: int = 4096
    drain_seconds: float = 30
    client_seconds: float = 30
    pass_through: Sequence[str] = ()
    allow_origins: Sequence[str] = ()
    reasoning_field: ReasoningField | None = None  # The flag, which comes before the file.

    def __post_init__(self) -> None:
        names: dict[str, str] = {}
        for key in self.keys:
            if key.secret in names:
                raise BudgetError(
                    f"the keys {names[key.secret] or '--api-key'} and {key.name} are the same; change one"
                )
            names[key.secret] = key.name
        if len(set(names.values())) < len(names):
            raise BudgetError("a key in the file has the name of one from a flag; rename it")

    def check(self) -> None:
        """Raises what a start would, as far as that shows without reaching an upstream."""
        _ = self.other_routes, [Endpoint(source.location, source.keywords).name for source in self.sources]

    @cached_property
    def keys(self) -> Sequence[Key]:
        return (*self.flagged_keys, *self.config.keys)

    @cached_property
    def other_routes(self) -> PassThrough:
        return PassThrough(self.pass_through, restricted=bool(self.keys) or self.config.has_ceiling)
