"""A fault with an HTTP status. Each dialect writes it in its own way."""

from thinkcap.core import ContextError, ModelError, RequestError, ThinkcapError, ToolCallError, UpstreamError


class HttpError(ThinkcapError):
    def __init__(self, message: str, status: int = 400, retry_after: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
        self.param: str | None = None
        self.code: str | None = None

    @classmethod
    def of(cls, error: ThinkcapError) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, UpstreamError):
            return cls(with_flags(error), error.status, error.retry_after)
        # Clients try again after a 502. After an empty turn they would only stop.
        status = 502 if isinstance(error, ToolCallError) else 503 if isinstance(error, ModelError) else 400
        wrapped = cls(with_flags(error), status)
        wrapped.param = error.param if isinstance(error, RequestError) else None
        wrapped.code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return wrapped


def with_flags(error: ThinkcapError) -> str:
    """The message for someone who started a command, to whom the settings that cure it are flags."""
    flags = " and ".join(f"--{name.replace('_', '-')}" for name in error.settings)
    return f"{error} (see {flags})" if flags else str(error)
