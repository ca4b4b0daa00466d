"""A fault with an HTTP status. Each dialect writes it in its own way."""

from thinkcap.core import ContextError, ModelError, ThinkcapError


class HttpError(ThinkcapError):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, retry_after: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.retry_after = retry_after
        self.code: str | None = None

    @classmethod
    def of(cls, error: ThinkcapError) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        wrapped = cls(str(error), 503 if isinstance(error, ModelError) else 400)
        wrapped.code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return wrapped


def refusal(name: str, why: str) -> HttpError:
    """Refuse a request's field by name."""
    return HttpError(f"{name} {why}", param=name)
