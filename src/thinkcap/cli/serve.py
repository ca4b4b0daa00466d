"""`thinkcap serve`: the gateway."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Exit, Option

from thinkcap.cli import flags
from thinkcap.cli.source import client_arguments


class Mode(str, Enum):
    steer = "steer"
    delegate = "delegate"


@flags.with_budget_flags
def serve(
    upstream: Annotated[str | None, Option(help="The URL of the server to stand in front of.")] = None,
    model: Annotated[str | None, Option(help="Or a model to run here: a Hub id, a folder or a GGUF file.")] = None,
    *,
    max_budget: Annotated[int | None, Option(min=-1, help="The most that a request can get.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file with these rules, efforts and rules per model.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8484,
    api_key: Annotated[str | None, Option(help="The key that clients must send.")] = None,
    upstream_key: flags.UpstreamKey = None,
    tokenizer: flags.Tokenizer = None,
    mode: Annotated[Mode, Option(help="With delegate, every chat goes to the upstream's own cap.")] = Mode.steer,
    workers: Annotated[int, Option(min=1, max=256, help="Processes that share the port.")] = 1,
    max_concurrency: Annotated[int, Option(min=1, help="Open requests for each worker.")] = 4096,
    stall_seconds: Annotated[float, Option(min=0.01, help="How long the upstream may be silent.")] = 600,
    drain_seconds: Annotated[float, Option(min=0.01, help="How long open requests get at shutdown.")] = 30,
    start: flags.Start = None,
    end: flags.End = None,
    close: flags.Close = None,
    **options: Any,
) -> None:
    """Enforce the budget in front of a server, or on a model run here.

    The budget options hold for requests that do not name their own. Each flag can be set in the
    environment too: --max-budget is THINKCAP_MAX_BUDGET.
    """
    if (upstream is None) == (model is None):
        raise BadParameter("give one of them", param_hint="--upstream or --model")
    if model and (workers > 1 or tokenizer or upstream_key or mode is Mode.delegate):
        raise BadParameter("--workers, --tokenizer, --upstream-key and --mode need --upstream", param_hint="--model")
    if api_key == "":
        raise BadParameter("it is empty; leave it out for a gateway without a key", param_hint="--api-key")

    from thinkcap.gateway import supervisor
    from thinkcap.gateway.config import Config
    from thinkcap.gateway.worker import Settings

    source, client = client_arguments(upstream, model, upstream_key, tokenizer)
    client |= {"start": start, "end": end, "close": close, "mode": mode.value, "timeout": stall_seconds}
    rules = Config(config, max_budget=max_budget, **options)
    settings = Settings(rules, source, client, api_key, max_concurrency, drain_seconds)
    raise Exit(supervisor.serve(settings, host, port, workers))
