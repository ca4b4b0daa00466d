"""Renders a chat here for upstreams with no route that does, and there for models with no Jinja template."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any

from thinkcap.chat.form import CONTINUE
from thinkcap.chat.history import with_parsed_arguments
from thinkcap.chat.request import Json, Request
from thinkcap.core import Fault, FormatError, UpstreamError
from thinkcap.formats.detect import ModelFiles
from thinkcap.formats.template import THOUGHT_FIELDS, THOUGHT_SHAPES
from thinkcap.models.model import Model
from thinkcap.upstreams.base import refuse_unknown


def render(model: Model, request: Request) -> str:
    if (template := model.format.template) is None:
        raise FormatError(f"{model.name} has no chat template; name a chat model, or send a raw prompt")
    refuse_unknown(request.prompt_fields, {*CONTINUE, "documents"}, "is not taken by this upstream; leave it out")
    options: Json = {"add_generation_prompt": not request.prompt_fields.get("continue_final_message")}
    options |= request.template_options | request.prompt_fields | {"tools": request.tools or None}
    messages = [*map(template_form, request.messages)]
    if template.thought_shape not in (None, "fields") and any("reasoning_content" in each for each in messages):
        messages = [_shaped(each, str(template.thought_shape)) for each in messages]
    return template.render(messages, **options)


def server_rendered(
    files: ModelFiles, mentions: str, render_there: Callable[[list[Json], Json], Coroutine[None, None, str]]
) -> ModelFiles:
    """Detection then probes the server's template, from the compiling thread. It tries the switches in `mentions`."""
    loop = asyncio.get_running_loop()

    def renderer(messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        try:
            return asyncio.run_coroutine_threadsafe(render_there([*map(dict, messages)], dict(options)), loop).result()
        except UpstreamError as error:
            if error.kind is Fault.REFUSED:
                raise FormatError(str(error)) from None
            raise

    return replace(files, chat_template=mentions, renderer=renderer)


def template_form(message: Json) -> Json:
    """Templates expect text as one string, and a call's arguments as an object."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(str(part["text"]) for part in content if "text" in part)
    calls = {"tool_calls": [*map(with_parsed_arguments, message["tool_calls"])]} if message.get("tool_calls") else {}
    return {name: value for name, value in message.items() if value is not None} | {"content": content} | calls


def _shaped(message: Json, shape: str) -> Json:
    """Some templates look for a thought inside the content, and want all turns alike. Servers see to that."""
    if message["role"] != "assistant":
        return message
    others = {name: value for name, value in message.items() if name not in THOUGHT_FIELDS}
    return others | THOUGHT_SHAPES[shape](message.get("reasoning_content", ""), message["content"])
