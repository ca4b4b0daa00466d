"""A fault with an HTTP status. Each dialect writes it in its own way."""

from thinkcap.core.errors import ModelError, ThinkcapError


class HttpError(ThinkcapError):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, retry_after: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.retry_after = retry_after

    @classmethod
    def of(cls, error: ThinkcapError) -> "HttpError":
        return error if isinstance(error, HttpError) else cls(str(error), 503 if isinstance(error, ModelError) else 400)


def refusal(name: str, why: str) -> HttpError:
    """Refuse a request's field by name."""
    return HttpError(f"{name} {why}", param=name)
