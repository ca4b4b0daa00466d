"""A fault with an HTTP status. Each dialect writes it in its own way."""

from thinkcap.core import (
    ContextError,
    ModelError,
    RequestError,
    ThinkcapError,
    ToolCallError,
    UnknownModelError,
    UpstreamError,
)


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
            wrapped = cls(error.with_flags(), error.status, error.retry_after)
            if isinstance(error, UnknownModelError):
                wrapped.param, wrapped.code = "model", "model_not_found"
            return wrapped
        # Clients try again after a 502. After an empty turn they would only stop.
        status = 502 if isinstance(error, ToolCallError) else 503 if isinstance(error, ModelError) else 400
        wrapped = cls(error.with_flags(), status)
        wrapped.param = error.param if isinstance(error, RequestError) else None
        wrapped.code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return wrapped
