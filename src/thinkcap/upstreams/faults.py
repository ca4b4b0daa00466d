"""Gives each way in which a server can fail its kind. Nothing else looks at a status."""

import re

from thinkcap.core import Fault, UpstreamError

OVERFLOW = re.compile(
    r"context (?:length|size|window)|maximum allowed length|max_model_len|max_seq_len|exceed_context", re.IGNORECASE
)
# Some servers report these as errors of their own, with a 500 or no status, and clients would try again in vain.
_MISREPORTED = {
    400: re.compile(
        r"context length|(?:image|audio|video|vision) input|not support (?:images|vision|multimodal)", re.IGNORECASE
    ),
    404: re.compile("Unexpected endpoint"),
}
# A router answers 502 or 504 for a server that it cannot reach.
_KINDS = {
    **dict.fromkeys((301, 302, 303, 307, 308, 404, 405, 501), Fault.MISSING),
    **dict.fromkeys((408, 429, 503, 529), Fault.BUSY),
    **dict.fromkeys((502, 504), Fault.UNREACHABLE),
}


def fault_from(status: int, words: str, retry_after: str | None = None) -> UpstreamError:
    """The error for a reply with this status, or for an event that names it."""
    if status in (401, 403):  # Its words may quote the key.
        why = "the upstream wants a key, or refused the one given"
        return UpstreamError(why, kind=Fault.UNAUTHORISED, settings=("upstream_key",))
    meant = next((code for code, says in _MISREPORTED.items() if status in (500, 501) and says.search(words)), status)
    is_refusal = 400 <= meant < 500
    kind = _KINDS.get(meant) or (Fault.REFUSED if is_refusal else Fault.FAILED)
    if kind is Fault.REFUSED and OVERFLOW.search(words):
        kind = Fault.OVERFLOW
    shown = meant if is_refusal or meant == 503 else 502
    return UpstreamError(f"the upstream answered {status}: {words}", shown, retry_after, kind=kind)


def broke_off() -> UpstreamError:
    return UpstreamError("the upstream's reply broke off", kind=Fault.BROKEN)


class ShapeError(UpstreamError):
    """The reply is not JSON, or not what that route gives on the servers that we know."""

    def __init__(self, message: str) -> None:
        super().__init__(message, kind=Fault.FAILED)


class StaleModelError(UpstreamError):
    """The request was planned for a model that has since been learnt anew. It can be made again at once."""

    def __init__(self, why: str) -> None:
        super().__init__(f"{why}; send the request again", 503, retry_after="0", kind=Fault.BUSY)


class SwappedError(StaleModelError):
    def __init__(self) -> None:
        super().__init__("the upstream has changed its model")
