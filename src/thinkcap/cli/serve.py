"""`thinkcap serve`: the gateway."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Exit, Option

from thinkcap.cli import flags


class Mode(str, Enum):
    steer = "steer"
    delegate = "delegate"


def serve(
    upstream: Annotated[str | None, Option(help="The URL of the server to stand in front of.")] = None,
    model: Annotated[str | None, Option(help="Or a model to run here: a Hub id, a folder or a GGUF file.")] = None,
    budget: Annotated[int | None, Option(min=-1, help="The budget of requests that name none.")] = None,
    max_budget: Annotated[int | None, Option(min=-1, help="The most that a request can get.")] = None,
    answer_tokens: flags.AnswerTokens = None,
    message: flags.Message = None,
    window: flags.Window = None,
    loop_rescue: flags.LoopRescue = None,
    confidence_margin: flags.ConfidenceMargin = None,
    think_seconds: flags.ThinkSeconds = None,
    config: Annotated[Path | None, Option(help="A TOML file with these rules, efforts and rules per model.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8484,
    api_key: Annotated[str | None, Option(help="The key that clients must send.")] = None,
    upstream_key: Annotated[str | None, Option(help="The key that the upstream wants.")] = None,
    tokenizer: Annotated[str | None, Option(help="The upstream's model, if the gateway cannot find it.")] = None,
    mode: Annotated[Mode, Option(help="With delegate, every chat goes to the upstream's own cap.")] = Mode.steer,
    workers: Annotated[int, Option(min=1, max=256, help="Processes that share the port.")] = 1,
    max_concurrency: Annotated[int, Option(min=1, help="Open requests for each worker.")] = 4096,
    stall_seconds: Annotated[float, Option(min=0.01, help="How long the upstream may be silent.")] = 600,
    drain_seconds: Annotated[float, Option(min=0.01, help="How long open requests get at shutdown.")] = 30,
    start: flags.Start = None,
    end: flags.End = None,
    close: flags.Close = None,
) -> None:
    """Enforce the budget in front of a server, or on a model run here.

    Each flag can be set in the environment too: --max-budget is THINKCAP_MAX_BUDGET.
    """
    if (upstream is None) == (model is None):
        raise BadParameter("give one of them", param_hint="--upstream or --model")
    if model and (workers > 1 or tokenizer or upstream_key or mode is Mode.delegate):
        raise BadParameter("--workers, --tokenizer, --upstream-key and --mode need --upstream", param_hint="--model")
    if api_key == "":
        raise BadParameter("it is empty; leave it out for a gateway without a key", param_hint="--api-key")

    from thinkcap.formats.detect import override
    from thinkcap.gateway import supervisor
    from thinkcap.gateway.config import Config
    from thinkcap.gateway.upstreams.server import Hints
    from thinkcap.gateway.worker import Settings

    settings = Settings(
        Config(
            config,
            budget=budget,
            max_budget=max_budget,
            answer_tokens=answer_tokens,
            message=message,
            window=window,
            loop_rescue=loop_rescue,
            confidence_margin=confidence_margin,
            think_seconds=think_seconds,
        ),
        model=model,
        upstream=upstream,
        upstream_key=upstream_key,
        api_key=api_key,
        hints=Hints(tokenizer, override(start, end, close)),
        mode=mode.value,
        max_concurrency=max_concurrency,
        stall_seconds=stall_seconds,
        drain_seconds=drain_seconds,
    )
    raise Exit(supervisor.serve(settings, host, port, workers))
