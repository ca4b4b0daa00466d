"""The keys that clients send, each with its own rules and models."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiohttp import web

from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.policy.rules import Rules
from thinkcap.models.names import ByName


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

    def allowed(self, model: str | None) -> str | None:
        """The name as the operator spelled it, since a server may have another model under a near one."""
        if self.models is None:
            return model
        if not (found := ByName({name: name for name in self.models}).get(model or next(iter(self.models), ""))):
            raise HttpError("this API key may not use that model; /v1/models lists those that it may", 403)
        return found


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
