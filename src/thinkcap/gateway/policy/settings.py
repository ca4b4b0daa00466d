"""All that the operator has set."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from thinkcap.gateway.policy.access import PassThrough
from thinkcap.gateway.policy.config import Config, Source


@dataclass(frozen=True)
class Settings:
    config: Config
    sources: Sequence[Source]
    api_key: str | None = field(default=None, repr=False)
    max_concurrency: int = 4096
    drain_seconds: float = 30
    client_seconds: float = 30
    pass_through: Sequence[str] = ()
    allow_origins: Sequence[str] = ()

    @cached_property
    def other_routes(self) -> PassThrough:
        return PassThrough(self.pass_through, restricted=self.api_key is not None or self.config.has_ceiling)
