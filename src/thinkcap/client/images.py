"""Images as a caller gives them, made into the `image_url` parts of a message."""

import os
import re
from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from thinkcap.chat import form
from thinkcap.chat.request import Json
from thinkcap.core import refusal

ImageSource = str | bytes | os.PathLike[str]

_SIGNATURES = {
    "png": rb"\x89PNG",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"(?s)RIFF....WEBP",
    "bmp": rb"(?s)BM....\0\0\0\0",
    "tiff": rb"II\*\0|MM\0\*",
}
_URL = re.compile(r"data:|https?://", re.IGNORECASE)


def image_urls(images: ImageSource | Sequence[ImageSource]) -> list[str]:
    """A URL is passed on as it is. Only a server ever fetches one."""
    return [*map(_url, images if isinstance(images, list | tuple) else [images])]


def with_images(messages: list[Json], urls: Sequence[str]) -> list[Json]:
    """The images go before the text of the user's last message."""
    if not urls:
        return messages
    last = max((number for number, each in enumerate(messages) if each["role"] == "user"), default=None)
    if last is None:
        raise refusal("images", "need a message from the user to go in")
    content = messages[last].get("content") or []
    parts = [*map(form.image_part, urls), *([form.text_part(content)] if isinstance(content, str) else content)]
    return [*messages[:last], messages[last] | {"content": parts}, *messages[last + 1 :]]


def _url(image: object) -> str:
    if isinstance(image, str) and _URL.match(image):
        return image
    if not isinstance(image, str | bytes | os.PathLike):
        raise refusal("images", f"must be a list of paths, bytes or data URLs; got {type(image).__name__}")
    name = "the bytes given" if isinstance(image, bytes) else f"{os.fspath(image)!r:.200}"
    try:
        with BytesIO(image) if isinstance(image, bytes) else Path(image).expanduser().open("rb") as file:
            head = file.read(12)  # What is no image, such as a video, is refused before it is read whole.
            if kind := next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head)), None):
                return f"data:image/{kind};base64,{b64encode(head + file.read()).decode()}"
    except OSError as error:
        raise refusal("images", f"cannot be read from {name}: {error.strerror}") from None
    raise refusal("images", f"must be one of {', '.join(_SIGNATURES)}; convert {name}")
