"""Where the words that ask for a short thought go."""

import re

from thinkcap.chat.form import with_ending
from thinkcap.chat.request import Json


def ask_for_brevity(messages: list[Json], words: str) -> list[Json]:
    """The words end every user's message, so each turn's prompt begins with the last one's and stays in the cache.

    In the system prompt they would part it from that of other requests, or replace a template's default one.
    """
    asking, has_replied = [], False
    for message in messages:
        is_users = message["role"] == "user" and not (has_replied and _is_wrapped(message.get("content")))
        asking.append(with_ending(message, words) if is_users else message)
        has_replied |= message["role"] == "assistant"
    return asking


def _is_wrapped(content: object) -> bool:
    """Some agents send a tool's result as the user's, and templates know it by the tag around it."""
    tag = re.match(r"<(\w+)>", content) if isinstance(content, str) else None
    return bool(tag and tag.string.endswith(f"</{tag[1]}>"))
