"""OpenAI's custom tools, which take free text. Templates know only functions, so each is one of a single string."""

import msgspec

from thinkcap.chat import form
from thinkcap.chat.request import Json

_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The whole input, as plain text."}},
    "required": ["input"],
}


class Grammar(msgspec.Struct):
    syntax: str = ""
    definition: str = ""


def as_function(name: str, description: str | None, grammar: Grammar | None) -> Json:
    """The model is shown the grammar, and is not held to it."""
    if grammar and grammar.definition:
        description = f"{description or ''}\nThe input must match this {grammar.syntax} grammar:\n{grammar.definition}"
    return form.tool(name, description and description.lstrip(), _PARAMETERS)


def arguments_for(text: object) -> str:
    return msgspec.json.encode({"input": text}).decode()


def input_in(arguments: str) -> str:
    """Arguments of any other shape go to the tool as they are, so that it can tell the model what is wrong."""
    try:
        [text] = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except (msgspec.DecodeError, ValueError):
        return arguments
    return text
