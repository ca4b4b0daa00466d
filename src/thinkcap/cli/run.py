"""`thinkcap run`: a streamed answer under a budget, or a conversation."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from thinkcap.cli import flags
from thinkcap.cli.flags import DEFAULT_MODEL, client_arguments
from thinkcap.cli.terminal import complain
from thinkcap.core import ThinkcapError, amount, whole_number

if TYPE_CHECKING:
    from thinkcap import Reply
    from thinkcap.client.sync_client import Stream

_MAX_TOKENS = 4096

Ask = Callable[[list[dict[str, Any]]], "Reply"]


@flags.with_budget_flags
def run(
    prompt: Annotated[
        str | None, Argument(help="The question. Without one, it reads a pipe or holds a conversation.")
    ] = None,
    upstream: flags.Upstream = None,
    model: Annotated[
        str | None,
        Option(help=f"A Hub id, folder or GGUF file to run here, or a name on the server.  [default: {DEFAULT_MODEL}]"),
    ] = None,
    max_tokens: Annotated[
        int | None,
        Option(help=f"The most tokens of thought and answer together.  [default: {_MAX_TOKENS}, or a gateway's own]"),
    ] = None,
    *,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    image: Annotated[
        list[str] | None, Option(help="An image to show with the first question: a file or a URL. Repeatable.")
    ] = None,
    as_json: flags.Json = False,
    temperature: Annotated[float | None, Option(help="0 is greedy.  [default: the model's own]")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    upstream_key: flags.UpstreamKey = None,
    tokenizer: flags.Tokenizer = None,
    start: flags.Start = None,
    end: flags.End = None,
    close: flags.Close = None,
    **options: Any,
) -> None:
    """Ask a reasoning model under a thinking budget, here or on a server.

    The first Ctrl-C closes the thought, and the second quits.
    """
    whole_number("--max-tokens", max_tokens, least=1)
    amount("--temperature", temperature)
    if tokenizer and not upstream:
        raise BadParameter("it needs --upstream", param_hint="--tokenizer")
    if image and not upstream:
        raise BadParameter("it needs --upstream, since a model that runs here reads only text", param_hint="--image")
    question = None if prompt is None and sys.stdin.isatty() else _read_prompt(prompt)

    from thinkcap.cli.screen import say_loading, show
    from thinkcap.client.images import image_urls, with_images
    from thinkcap.client.sync_client import Client
    from thinkcap.formats.imports import do_without_torch
    from thinkcap.upstreams.servers.gateway import Gateway

    images = image_urls(image or [])
    if upstream:
        do_without_torch()
    source, keywords = client_arguments(upstream, model, upstream_key, tokenizer)
    # A model that would be fetched and run here must think. A server is asked just as the gateway would ask it.
    thinking = None if upstream or options["budget"] == 0 else True
    keywords |= {"start": start, "end": end, "close": close}
    with Client(source, **keywords) as client:
        if not (max_tokens or (upstream and client._wait(client._client.connect()).name == Gateway.name)):
            max_tokens = _MAX_TOKENS

        def ask(messages: list[dict[str, Any]]) -> "Reply":
            stream = client.stream(
                with_images(messages[:1], images) + messages[1:],
                system=system,
                thinking=thinking,
                max_tokens=max_tokens,
                temperature=temperature,
                seed=seed,
                **options,
            )
            if len(messages) == 1:
                say_loading(source if not upstream else model or "the server's model")
            # A download cannot be cancelled, so until the stream has begun Ctrl-C ends the process.
            with _on_interrupt(signal.SIG_DFL), stream, _on_interrupt(_answer_now_or_quit(stream)):
                return show(stream, as_json)

        if question is None:
            _converse(ask)
        else:
            ask([{"role": "user", "content": question}])


def _read_prompt(prompt: str | None) -> str:
    if prompt is None or prompt == "-":
        if sys.stdin.isatty():
            raise BadParameter("give a question, or pipe one in", param_hint="PROMPT")
        from thinkcap.formats.saved_text import decode_saved

        prompt = decode_saved(sys.stdin.buffer.read()).strip()
    if not prompt.strip():
        raise BadParameter("the question is empty", param_hint="PROMPT")
    return prompt


def _converse(ask: Ask) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  # It gives `input` editing and history. Windows has its own.
    print("Ask a question. Ctrl-C closes a thought, and Ctrl-D ends the conversation.", file=sys.stderr)
    history: list[dict[str, Any]] = []
    while True:
        try:
            question = {"role": "user", "content": input("\n> ").strip()}
        except EOFError:
            print(file=sys.stderr)
            return
        if question["content"]:
            try:
                history += [question, ask([*history, question]).message]
            except ThinkcapError as error:
                if not history:
                    raise
                complain(error.with_flags())  # The conversation so far is kept.


def _answer_now_or_quit(stream: "Stream") -> Callable[..., None]:
    interrupted = False

    def on_interrupt(*_: object) -> None:
        nonlocal interrupted
        if interrupted or not stream.thinking:
            raise KeyboardInterrupt
        interrupted = True
        stream.answer_now()

    return on_interrupt


@contextmanager
def _on_interrupt(handler: Any) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
