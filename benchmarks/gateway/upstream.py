"""A stand-in for vLLM that answers at once from prepared bytes. It thinks for ever unless its thought is closed.

python upstream.py TOKENIZER NAME=PORT [NAME=PORT ...]
"""

import asyncio
import socket
import sys
from itertools import cycle, islice

import msgspec
import uvloop
from aiohttp import web
from msgspec import Raw, Struct

from thinkcap.formats.hub import load_tokenizer

PROSE = " We add the heads and the legs, so that 35 and 94 make 129 in all, and then we count each of them again"
HEAD = {"id": "cmpl-1", "created": 1, "model": "stand-in"}
CONTEXT_TOKENS = 1 << 20
SHORT = 1 << 14  # A text of fewer bytes is really tokenised, since the gateway checks the vocabulary that way.


class Message(Struct):
    role: str
    content: Raw = Raw()


class Body(Struct):
    """What may be long is left undecoded, so that this server is never the slow one."""

    messages: list[Message] = []
    prompt: Raw = Raw()
    max_tokens: int = 16
    stream: bool = False
    temperature: float = 0  # It carries the seconds between tokens, since every proxy passes that field on.


def sse(data: dict) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(HEAD | data)


def main(source: str, *served: str) -> None:
    names = {int(port): name for name, _, port in (each.rpartition("=") for each in served)}
    sys.modules["torch"] = None  # Or transformers takes seconds to import it.
    tokenizer = load_tokenizer(source)
    ids = tokenizer.encode(PROSE, add_special_tokens=False)
    words = [tokenizer.decode([token]) for token in ids]
    opening = msgspec.json.encode(tokenizer.encode("<|im_start|>assistant\n<think>\n", add_special_tokens=False))[1:-1]
    spelled = [b"%d," % token for token in ids]
    beginnings = [(count, b",%s]" % b"".join(spelled[:count])[:-1]) for count in range(len(ids), 0, -1)]

    def chat_events(field: str) -> list[bytes]:
        choices = ({"index": 0, "delta": {field: word}, "finish_reason": None} for word in words)
        return [sse({"object": "chat.completion.chunk", "choices": [choice]}) for choice in choices]

    thought, answer = chat_events("reasoning_content"), chat_events("content")
    tokens = [sse({"choices": [{"text": word, "token_ids": [token]}]}) for word, token in zip(words, ids, strict=True)]
    ending = sse({"choices": [{"index": 0, "delta": {}, "text": "", "finish_reason": "length"}]}) + b"data: [DONE]\n\n"

    def tokenize(body: Body) -> bytes:
        if 0 < len(body.prompt) < SHORT:
            return msgspec.json.encode(tokenizer.encode(msgspec.json.decode(body.prompt), add_special_tokens=False))
        rounds, rest = divmod((len(body.prompt) + sum(len(each.content) for each in body.messages)) // 4, len(ids))
        text = b"".join(spelled) * rounds + b"".join(spelled[:rest])
        if body.messages and body.messages[-1].role == "assistant":
            return b"[%s,%s]" % (opening, text.rstrip(b","))
        return b"[%s%s]" % (text, opening)

    def words_said(body: Body) -> int:
        """How much of the sentence the prompt ends with. A call after a fault goes on from there."""
        tail = bytes(memoryview(body.prompt)[-256:])
        return next((count for count, ending in beginnings if tail.endswith(ending)), 0)

    async def stream(request: web.Request, pause: float, events: list[bytes]) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events if pause else [b"".join(events)]:
            await response.write(event)
            await asyncio.sleep(pause)
        await response.write_eof(ending)
        return response

    async def handle(request: web.Request) -> web.StreamResponse:
        if request.method == "GET":
            name = names[request.transport.get_extra_info("sockname")[1]]
            card = {"id": name, "owned_by": "vllm", "root": source, "max_model_len": CONTEXT_TOKENS}
            return web.json_response({"data": [card]})
        body = msgspec.json.decode(await request.content.read(), type=Body)
        if request.path == "/tokenize":
            return web.Response(body=b'{"tokens":%s}' % tokenize(body))
        count, pause = body.max_tokens, body.temperature
        if request.path == "/v1/completions":
            said = words_said(body)
            return await stream(request, pause, list(islice(cycle(tokens), said, said + count)))
        if body.stream:
            return await stream(
                request, pause, [*islice(cycle(thought), count // 2), *islice(cycle(answer), count // 2)]
            )
        text = "".join(islice(cycle(words), count // 2))
        message = {"role": "assistant", "reasoning_content": text, "content": text}
        choice = {"index": 0, "message": message, "finish_reason": "length"}
        usage = {"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1}
        return web.json_response(HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    listeners = [socket.create_server(("127.0.0.1", port)) for port in names]
    options = {"backlog": 4096, "print": None, "handler_cancellation": True, "shutdown_timeout": 0.1}
    web.run_app(app, sock=listeners, loop=uvloop.new_event_loop(), **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
