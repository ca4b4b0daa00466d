"""A request's body, within the limits."""

from typing import Any

import msgspec
from aiohttp import web

from thinkcap.gateway.errors import HttpError
from thinkcap.session.request import Json

LARGEST_BODY = 32 << 20
DEEPEST_NESTING = 128


async def read_bytes(request: web.Request) -> bytes:
    too_large = HttpError(f"the body is over the limit of {LARGEST_BODY >> 20} MiB", 413)
    if (request.content_length or 0) > LARGEST_BODY:
        raise too_large
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError:
        raise HttpError("the body could not be read; check its Content-Encoding and length") from None


async def read_json(request: web.Request) -> Json:
    too_deep = HttpError(f"the body is nested over the limit of {DEEPEST_NESTING} levels")
    data = (await read_bytes(request)).removeprefix(b"\xef\xbb\xbf")
    try:
        body = msgspec.json.decode(data, type=dict)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HttpError(f"the body must be a JSON object in UTF-8: {error}") from None
    level: list[Any] = [body]
    for _ in range(DEEPEST_NESTING):
        children = (node.values() if type(node) is dict else node for node in level)
        if not (level := [child for values in children for child in values if type(child) in (dict, list)]):
            return body
    raise too_deep
