"""`thinkcap inspect`: what was detected, and from what."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from thinkcap.cli import flags
from thinkcap.cli.terminal import printable_json

if TYPE_CHECKING:
    from thinkcap.client.async_client import AsyncClient
    from thinkcap.formats.detect import Format


def inspect(
    model: Annotated[
        str,
        typer.Argument(
            envvar="THINKCAP_UPSTREAM", help="A Hub id, a folder, a GGUF file or a server's URL.", show_default=False
        ),
    ],
    name: Annotated[str | None, typer.Option("--model", help="The model to show, if the server has several.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="The model's Hub id or folder, if the server hides it.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="THINKCAP_UPSTREAM_KEY", help="The server's key.")] = None,
    as_json: flags.Json = False,
    start: flags.Start = None,
    end: flags.End = None,
    close: flags.Close = None,
) -> None:
    """Show a model's reasoning markers and EOS set, without loading its weights."""
    import asyncio

    from thinkcap.client.async_client import AsyncClient
    from thinkcap.client.endpoint import is_url
    from thinkcap.formats.detect import detect, override
    from thinkcap.formats.load import read_model

    given, urls = override(start, end, close), model.split()
    model = urls[0] if urls and all(map(is_url, urls)) else model  # `serve` reads several from the variable.
    if is_url(model):
        client = AsyncClient(model, model=name, tokenizer=tokenizer, api_key=api_key, start=start, end=end, close=close)
        facts = asyncio.run(_served_facts(client, name))
    elif name or tokenizer:
        raise typer.BadParameter("they are for a server's URL", param_hint="--model and --tokenizer")
    else:
        facts = _facts(detect(read_model(model), given))
    if as_json:
        print(printable_json(facts))
        return
    for fact, value in facts.items():
        if value not in (None, []):
            print(f"{fact:<15}{printable_json(value)}")
    if not facts["reasoning"]:
        print("No reasoning markers were found. If this model does reason, name them with --start and --end.")


async def _served_facts(client: "AsyncClient", name: str | None) -> dict[str, Any]:
    from thinkcap.client.modes import COSTS, find_mode

    async with client:
        upstream = await client.connect()
        model = await upstream.model(name)
        mode = await find_mode(upstream, model) if model.reasons else None
        image_mode = await find_mode(upstream, model, with_image=True) if model.reasons else None
    capabilities = upstream.capabilities(model)
    served = {
        "server": upstream.name,
        "model": model.id,
        "mode": mode,
        "cost": mode and COSTS[mode],
        "image_mode": image_mode,
        "steered_on": ("token ids" if capabilities.token_ids else "text") if mode == "steer" else None,
        "hindrance": capabilities.unsteerable_reason,
    }
    facts = _facts(model.format)
    if not model.has_vocabulary:
        facts = dict.fromkeys(facts) | {"reasoning": model.reasons}
    return served | facts | {"context_tokens": model.context_tokens}


def _facts(detected: "Format") -> dict[str, Any]:
    markers, encode = detected.markers, detected.files.vocabulary.encode
    switch = detected.template.switch if detected.template else None
    return {
        "reasoning": markers is not None,
        "source": detected.source,
        "start": markers and markers.start,
        "end": markers and markers.end,
        "close": markers and markers.close,
        "start_ids": encode(markers.start.encode()) if markers else [],
        "end_ids": encode(markers.end.encode()) if markers else [],
        "tool_openers": list(markers.tool_openers) if markers else [],
        "turn_headers": list(markers.headers) if markers else [],
        "off_switch": switch and (switch.off or switch.off_word),
        "eos_token_ids": sorted(detected.eos_token_ids),
        "context_tokens": detected.files.context_tokens,
    }
