"""`thinkcap serve`: the gateway."""

import os
import signal
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Context, Exit, Option

from thinkcap.chat.defaults import lowest_ceiling
from thinkcap.cli import flags
from thinkcap.cli.flags import client_arguments

_PORT = 8484


class ModeFlag(str, Enum):
    steer = "steer"
    delegate = "delegate"
    chat = "chat"
    reask = "reask"


class ReasoningFlag(str, Enum):
    reasoning_content = "reasoning_content"
    reasoning = "reasoning"
    both = "both"


def _whole_keys(context: Context, keys: list[str] | None) -> list[str] | None:
    """A repeatable flag's variable is split at spaces, which would make each word of a key into a key."""
    source, whole = context.get_parameter_source("api_key"), os.environ.get("THINKCAP_API_KEY")
    return [whole] if whole and source and source.name != "COMMANDLINE" else keys


def _port(given: str | int) -> int:
    """Kubernetes sets THINKCAP_PORT to the URL of any Service that is named thinkcap."""
    text = str(given).strip()
    if text.startswith("tcp://") and text == os.environ.get("THINKCAP_PORT"):
        return _PORT
    if not (text.isdecimal() and int(text) <= 65535):
        raise BadParameter(f"it must be a number from 0 to 65535; got {text!r}")
    return int(text)


@flags.with_budget_flags
def serve(
    upstream: Annotated[list[str] | None, Option(help="The URL of a server to stand in front of. Repeatable.")] = None,
    model: Annotated[str | None, Option(help="Or a model to run here: a Hub id, a folder or a GGUF file.")] = None,
    *,
    max_budget: Annotated[int | None, Option(min=-1, help="The most that a request can get.")] = None,
    # A flag replaces its variable, but may not raise this one, so the variable is read a second time.
    max_budget_variable: Annotated[int | None, Option(min=-1, envvar="THINKCAP_MAX_BUDGET", hidden=True)] = None,
    config: Annotated[Path | None, Option(help="A TOML file of rules, keys, aliases and upstreams.")] = None,
    check: Annotated[
        bool, Option("--check", allow_from_autoenv=False, help="Check the flags and the file, and serve nothing.")
    ] = False,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(parser=_port, metavar="INTEGER", help="The port to listen on.")] = _PORT,
    api_key: Annotated[
        list[str] | None, Option(callback=_whole_keys, help="A key that clients may send. Repeatable.")
    ] = None,
    metrics_key: Annotated[str | None, Option(help="A key that reads /metrics and can use no model.")] = None,
    reasoning_field: Annotated[
        ReasoningFlag | None, Option(help="The thought's name in OpenAI's replies.  [default: both]")
    ] = None,
    upstream_key: flags.UpstreamKey = None,
    pass_through: Annotated[
        list[str] | None,
        Option(help="A route to open, with the upstream's key, or all; none closes the other routes. Repeatable."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="A web origin that may call, or *. By default the upstreams say. Repeatable.")
    ] = None,
    tokenizer: flags.Tokenizer = None,
    mode: Annotated[ModeFlag, Option(help="The way to keep a budget, wherever that way works.")] = ModeFlag.steer,
    slots: Annotated[
        int | None, Option(min=1, help="Requests that each server runs at once.  [default: found from the server]")
    ] = None,
    context: Annotated[
        int | None, Option(min=1, help="Tokens that each server's context holds.  [default: found from the server]")
    ] = None,
    workers: Annotated[int, Option(min=1, max=256, help="Processes that share the port.")] = 1,
    max_concurrency: Annotated[int, Option(min=1, help="Open requests for each worker.")] = 4096,
    stall_seconds: Annotated[float, Option(min=0.01, help="How long the upstream may be silent.")] = 600,
    client_seconds: Annotated[float, Option(min=0.01, help="How long a client may fail to send or to read.")] = 30,
    drain_seconds: Annotated[float, Option(min=0.01, help="How long open requests get at shutdown.")] = 30,
    start: flags.Start = None,
    end: flags.End = None,
    close: flags.Close = None,
    **options: Any,
) -> None:
    """Enforce the budget in front of servers, or on a model run here.

    The budget options hold for requests that do not name their own. Each flag can be set in the
    environment too: --max-budget is THINKCAP_MAX_BUDGET. SIGHUP reads the file again.
    """
    urls = upstream or []
    if model and (workers > 1 or slots or context or tokenizer or upstream_key or mode is not ModeFlag.steer):
        raise BadParameter(
            "--workers, --slots, --context, --tokenizer, --upstream-key and --mode need a server", param_hint="--model"
        )
    if tokenizer and len(urls) > 1:
        raise BadParameter("it fits one upstream; give each its own in the --config file", param_hint="--tokenizer")
    secrets = [each.strip() for each in api_key or ()]
    if "" in (*secrets, metrics_key and metrics_key.strip()):
        raise BadParameter(
            "it is empty; leave it out for a gateway without a key", param_hint="--api-key or --metrics-key"
        )

    if hasattr(signal, "SIGHUP"):  # The imports take seconds, and the file is read after them.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    from thinkcap.gateway.ops import supervisor
    from thinkcap.gateway.policy.config import Config, Source
    from thinkcap.gateway.policy.keys import Key
    from thinkcap.gateway.policy.settings import Settings

    rules = Config(config, max_budget=lowest_ceiling((max_budget, max_budget_variable)), **options)
    # A file may be checked apart from the flags that name its upstream.
    if bool(urls or rules.sources) == bool(model) and (model or not (check and config)):
        raise BadParameter("give one of them, or upstreams in the --config file", param_hint="--upstream or --model")
    if rules.sources and not urls and (upstream_key or tokenizer):
        raise BadParameter("the file's upstreams name their own", param_hint="--upstream-key and --tokenizer")
    flagged = [Source(*client_arguments(url, model, upstream_key, tokenizer)) for url in ([None] if model else urls)]
    if not (upstream_key or tokenizer):  # A server that the file lists too keeps the settings that it has there.
        flagged = [each for each in flagged if each.location not in [listed.location for listed in rules.sources]]
    shared: Any = {"start": start, "end": end, "close": close, "mode": mode.value, "timeout": stall_seconds}
    shared |= {"slots": slots, "context": context}
    keys = [Key(f"key-{number}" if len(secrets) > 1 else "", each) for number, each in enumerate(secrets, 1)]
    if metrics_key and not (keys or rules.keys):
        raise BadParameter("without other keys, /metrics needs none", param_hint="--metrics-key")
    settings = Settings(
        rules,
        [replace(source, keywords=shared | source.keywords) for source in (*flagged, *rules.sources)],
        [*keys, Key("metrics", metrics_key.strip(), models=())] if metrics_key else keys,
        max_concurrency,
        drain_seconds,
        client_seconds,
        pass_through or (),
        allow_origin or (),
        reasoning_field.value if reasoning_field else None,
    )
    if check:
        settings.check()
        print(f"No fault was found in {config or 'the flags'}.")
        return
    raise Exit(supervisor.serve(settings, host, port, workers))
