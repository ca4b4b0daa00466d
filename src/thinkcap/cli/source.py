"""Turns the flags that name a server or a model into a client's arguments."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from thinkcap.client.endpoint import EndpointKeywords

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"


def client_arguments(
    upstream: str | None, model: str | None, key: str | None, tokenizer: str | None
) -> tuple[str, "EndpointKeywords"]:
    """A key in the environment is passed over when the model runs here."""
    if upstream is None:
        return model or DEFAULT_MODEL, {}
    url = upstream if "://" in upstream else f"http://{upstream}"
    return url, {"model": model, "api_key": key, "tokenizer": tokenizer}
