"""Every error that thinkcap raises on purpose.

Each message names the cause and the cure. It quotes a request or a reply only after a colon or in quotation marks,
since the gateway logs only what comes before.
"""

from enum import Enum, auto


class ThinkcapError(Exception):
    """The base of thinkcap's errors. `settings` names those that would cure it, for a command to show as its flags."""

    def __init__(self, message: str = "", *, settings: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.settings = settings

    def with_flags(self) -> str:
        """The message for someone who started a command."""
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in self.settings)
        return f"{self} (see {flags})" if flags else str(self)


class BudgetError(ThinkcapError, ValueError):
    """An option is invalid, or the budget cannot be enforced on this request."""


class ContextError(BudgetError):
    """The prompt fills the context window."""


class RequestError(ThinkcapError, ValueError):
    """A request is malformed, or asks for what its upstream cannot do. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class FormatError(ThinkcapError, ValueError):
    """The model's reasoning markers are unknown or unusable."""


class ModelError(ThinkcapError):
    """A model's files, or the engine that runs them, could not be loaded."""


class MissingExtraError(ModelError, ImportError):
    """An optional engine is not installed."""


class Fault(Enum):
    """How an upstream failed. It is decided once, where the reply is read."""

    REFUSED = auto()  # It will not serve this request.
    MISSING = auto()  # It has no such route or model.
    OVERFLOW = auto()  # The request does not fit its context.
    UNAUTHORISED = auto()
    BUSY = auto()
    UNREACHABLE = auto()
    BROKEN = auto()  # The connection ended before the reply did.
    STALLED = auto()
    FAILED = auto()  # It reported an error of its own, or its reply is malformed.


class UpstreamError(ThinkcapError):
    """The server refused or failed. `status` is its own 4xx or 503, or else 502, or 504 if it fell silent."""

    def __init__(
        self,
        message: str,
        status: int = 502,
        retry_after: str | None = None,
        *,
        kind: Fault = Fault.REFUSED,
        settings: tuple[str, ...] = (),
    ) -> None:
        super().__init__(message, settings=settings)
        self.status, self.retry_after, self.kind = status, retry_after, kind


class UnknownModelError(UpstreamError):
    def __init__(self, name: str) -> None:
        why = f"no upstream serves the model {name[:200]!r}; /v1/models lists those that they do"
        super().__init__(why, 404, kind=Fault.MISSING)


class ToolCallError(ThinkcapError):
    """The model wrote a tool call that cannot be read."""


def refusal(name: str, why: str) -> RequestError:
    """Refuse a request's field by name."""
    return RequestError(f"{name} {why}", param=name)
