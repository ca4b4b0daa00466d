"""A stand-in for vLLM that answers at once from prepared bytes. It thinks for ever unless its thought is closed.

python upstream.py PORT TOKENIZER
"""

import asyncio
import sys
from itertools import cycle, islice

import msgspec
import uvloop
from aiohttp import web

from thinkcap.formats.hub import load_tokenizer

PROSE = " We add the heads and the legs, so that 35 and 94 make 129 in all, and then we count each of them again"
HEAD = {"id": "cmpl-1", "created": 1, "model": "stand-in"}


def sse(data: dict) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(HEAD | data)


def main(port: str, name: str) -> None:
    tokenizer = load_tokenizer(name)
    ids = tokenizer.encode(PROSE, add_special_tokens=False)
    words = [tokenizer.decode([token]) for token in ids]
    opening = tokenizer.encode("<|im_start|>assistant\n<think>\n", add_special_tokens=False)

    def chat_events(field: str) -> list[bytes]:
        choices = ({"index": 0, "delta": {field: word}, "finish_reason": None} for word in words)
        return [sse({"object": "chat.completion.chunk", "choices": [choice]}) for choice in choices]

    thought, answer = chat_events("reasoning_content"), chat_events("content")
    tokens = [sse({"choices": [{"text": word, "token_ids": [token]}]}) for word, token in zip(words, ids, strict=True)]
    ending = sse({"choices": [{"index": 0, "delta": {}, "text": "", "finish_reason": "length"}]}) + b"data: [DONE]\n\n"

    async def stream(request: web.Request, body: dict, events: list[bytes]) -> web.StreamResponse:
        """`temperature` carries the seconds between tokens, since every proxy passes that field on."""
        pause, response = body["temperature"], web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events if pause else [b"".join(events)]:
            await response.write(event)
            await asyncio.sleep(pause)
        await response.write_eof(ending)
        return response

    async def handle(request: web.Request) -> web.StreamResponse:
        if request.method == "GET":
            card = {"id": "stand-in", "owned_by": "vllm", "root": name, "max_model_len": 1 << 20}
            return web.json_response({"data": [card]})
        body = msgspec.json.decode(await request.read())
        if request.path == "/tokenize":
            history = list(islice(cycle(ids), len(body["messages"][0]["content"]) // 4))
            return web.Response(body=msgspec.json.encode({"tokens": history + opening}))
        count = body["max_tokens"]
        if request.path == "/v1/completions":
            return await stream(request, body, list(islice(cycle(tokens), count)))
        if body.get("stream"):
            return await stream(
                request, body, [*islice(cycle(thought), count // 2), *islice(cycle(answer), count // 2)]
            )
        text = "".join(islice(cycle(words), count // 2))
        message = {"role": "assistant", "reasoning_content": text, "content": text}
        choice = {"index": 0, "message": message, "finish_reason": "length"}
        usage = {"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1}
        return web.json_response(HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage})

    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, host="127.0.0.1", port=int(port), backlog=4096, print=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    main(*sys.argv[1:])
