"""Flags that several commands share, and the client's arguments that they stand for."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from thinkcap.core import OPTIONS

if TYPE_CHECKING:
    from thinkcap.client.endpoint import EndpointKeywords

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Start = Annotated[str | None, Option(help="The marker that opens a thought, instead of the detected one.")]
End = Annotated[str | None, Option(help="The marker that ends a thought, instead of the detected one.")]
Close = Annotated[str | None, Option(help="The whole text that a cut writes, the end marker included.")]
UpstreamKey = Annotated[str | None, Option(envvar="THINKCAP_UPSTREAM_KEY", help="The key that the server wants.")]
Tokenizer = Annotated[str | None, Option(help="The server's model, if it cannot be found.")]


def _upstream(context: Context, urls: str | None) -> str | None:
    """`serve` reads several URLs from the variable. It gives way to a `--model` that is a file or folder here."""
    source, model = context.get_parameter_source("upstream"), context.params.get("model")
    if source and source.name == "ENVIRONMENT" and model and Path(model).expanduser().exists():
        return None
    return next(iter((urls or "").split()), None)


Upstream = Annotated[
    str | None,
    Option(
        envvar="THINKCAP_UPSTREAM",
        show_envvar=True,
        help="The URL of the server to ask, or '' to run the model here.",
        callback=_upstream,
    ),
]


def _checker(name: str) -> Callable[[Any], Any]:
    return lambda value: OPTIONS[name].checked(f"--{name.replace('_', '-')}", value)


def with_budget_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that takes `**options` a flag for each budget option, after its positional parameters."""
    signature = inspect.signature(command)
    hints: dict[str, Any] = {
        name: Annotated[option.kind | None, Option(help=option.help, show_default=False, callback=_checker(name))]
        for name, option in OPTIONS.items()
    }
    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [inspect.Parameter(name, keyword, default=None, annotation=hint) for name, hint in hints.items()]
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    parameters = sorted((*added, *own), key=lambda each: each.kind)
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ |= hints
    return command


def client_arguments(
    upstream: str | None, model: str | None, key: str | None, tokenizer: str | None
) -> tuple[str, "EndpointKeywords"]:
    """A key in the environment is passed over when the model runs here."""
    if upstream is None:
        return model or DEFAULT_MODEL, {}
    url = upstream if "://" in upstream else f"http://{upstream}"
    return url, {"model": model, "api_key": key, "tokenizer": tokenizer}
