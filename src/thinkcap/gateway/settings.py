"""All that the operator has set."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from thinkcap.gateway.access import PassThrough
from thinkcap.gateway.config import Config, Source


@dataclass(frozen=True)
class Settings:
    config: Config
    sources: Sequence[Source]
    api_key: str | None = field(default=None, repr=False)
    max_concurrency: int = 4096
    drain_seconds: float = 30
    client_seconds: float = 30
    pass_through: PassThrough = field(default_factory=PassThrough)
    allow_origins: Sequence[str] = ()
