"""Client APIs. Each is a translation to the one request type and from the one stream of events."""

from thinkcap.gateway.dialects.base import Dialect
from thinkcap.gateway.dialects.openai import Chat, Completions

ROUTES: dict[str, type[Dialect]] = {"/chat/completions": Chat, "/completions": Completions}
