"""The keys that clients send, each with its own rules and models."""

import hmac
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from aiohttp import web

from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.policy.rules import Rules
from thinkcap.models.names import ByName

# With these a server would run other weights than the request's `model`. Ollama reads a name in any case.
_CHOOSING_FIELDS = {"model", "models", "lora", "lora_path", "adapters", "draft_model"}


@dataclass(frozen=True)
class Key:
    name: str = ""  # For the log and the metrics.
    secret: str = field(default="", repr=False)
    rules: Rules = field(default_factory=Rules)
    models: Sequence[str] | None = None  # The only names that it may use, if there is such a list.

    @property
    def may_monitor(self) -> bool:
        """The metrics and /ready name every model. A key with no models is for just that."""
        return not self.models

    def listed(self, model: str | None) -> str | None:
        """The name as the operator spelled it, since a server may have another model under a near one."""
        return ByName({name: name for name in self.models}).get(model or self.models[0]) if self.models else None

    def allowed(self, model: str | None) -> str | None:
        if self.models is None:
            return model
        if not (found := self.listed(model)):
            raise HttpError("this API key may not use that model; /v1/models lists those that it may", 403)
        return found

    def check_fields(self, names: Iterable[str]) -> None:
        """Those that go to the upstream beside the model's name."""
        if self.models and (found := _CHOOSING_FIELDS.intersection(map(str.casefold, names))):
            raise HttpError(f"this API key is held to its models, so it may not choose another with {min(found)}", 403)


NO_KEY = Key()


def find_key(http: web.Request, keys: Sequence[Key]) -> Key:
    if not keys:
        return NO_KEY
    scheme, _, bearer = http.headers.get("Authorization", "").partition(" ")
    for offered in (bearer.strip() if scheme.lower() == "bearer" else "", http.headers.get("X-Api-Key", "")):
        given = offered.encode(errors="replace")
        if found := [key for key in keys if hmac.compare_digest(given, key.secret.encode())]:
            return found[0]
    raise HttpError("the API key is missing or wrong", 401)
