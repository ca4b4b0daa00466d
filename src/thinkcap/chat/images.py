"""A chat's images, and how they travel beside a prompt that is text.

A server marks each image's place in the text. A prompt holds those places as offsets, since the marker differs from
server to server, and since a user's text may look like it.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar, cast

from msgspec import json

from thinkcap.chat.request import TEXT_PARTS, Json, Request

_DATA_URL = re.compile(r"data:(?:image/[^,]*)?;base64,")
_WORD_JOINER = "\u2060"  # It has no width.

Value = TypeVar("Value")


class Image(NamedTuple):
    offset: int  # In the prompt's text.
    base64: str


def inline_images(messages: Sequence[Json]) -> list[str]:
    """The base64 of each image that the messages themselves hold, in order."""
    return [*filter(None, map(_base64, _media(messages)))]


def has_other_media(messages: Sequence[Json]) -> bool:
    """Audio, video, files and images by URL. Only a chat route takes those."""
    return not all(map(_base64, _media(messages)))


def without_media(messages: Sequence[Json]) -> list[Json]:
    def text_only(content: object) -> object:
        return [part for part in content if part.get("type") in TEXT_PARTS] if isinstance(content, list) else content

    return [message | {"content": text_only(message.get("content"))} for message in messages]


def prompt_text(request: Request) -> str:
    """Something as long as a chat's prompt, less its images, for an estimate."""
    return json.encode([without_media(request.messages), request.tools]).decode()


def escaped(value: Value, marker: re.Pattern[str]) -> Value:
    """Any JSON, in which no text can be taken for the marker. Servers have no escape, so a look-alike is split."""
    text = marker.sub(lambda found: found[0][0] + _WORD_JOINER + found[0][1:], json.encode(value).decode())
    return cast(Value, json.decode(text))


def without_markers(rendered: str, marker: re.Pattern[str], images: Sequence[str]) -> tuple[str, tuple[Image, ...]]:
    """The text, and the images in their places.

    The pattern's group, if it has one, is an image's number. Otherwise they are counted from the last, since a server
    that shortens a history leaves out the first.
    """
    found, placed, removed = [*marker.finditer(rendered)], [], 0
    for place, each in enumerate(found, len(images) - len(found)):
        if 0 <= (number := int(each[1]) if each.lastindex else place) < len(images):
            placed.append(Image(each.start() - removed, images[number]))
        removed += len(each[0])
    return marker.sub("", rendered), tuple(placed)


def with_markers(text: str, images: Sequence[Image], marker: re.Pattern[str], spell: Callable[[int], str]) -> str:
    """`spell` gives the marker for each image's number."""
    parts, start = [], 0
    for number, image in enumerate(images):
        parts += [escaped(text[start : image.offset], marker), spell(number)]
        start = image.offset
    return "".join([*parts, escaped(text[start:], marker)])


def _media(messages: Sequence[Json]) -> Iterator[Json]:
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return (part for part in parts if part.get("type") not in TEXT_PARTS)


def _base64(part: Json) -> str:
    given = part.get("image_url") if part.get("type") == "image_url" else None
    url = given.get("url") if isinstance(given, dict) else given
    return url[header.end() :] if isinstance(url, str) and (header := _DATA_URL.match(url)) else ""
