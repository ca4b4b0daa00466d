"""A stand-in for vLLM that has a few slots, a queue and a steady pace. A question says how long its thought will be.

python slow_upstream.py TOKENIZER NAME=PORT [NAME=PORT ...]
"""

import asyncio
import random
import re
import socket
import sys
import time
from collections import Counter

import uvloop
from aiohttp import web
from upstream import CONTEXT_TOKENS, sse

from thinkcap.formats.hub import load_tokenizer

SLOTS, TOKENS_PER_SECOND, ANSWER_TOKENS = 4, 40, 20
PROMPT_STEPS = 2  # Each call spends this many tokens' time on its prompt, so a cut is not free.
QUESTION = "Think for {} tokens."


def main(source: str, *served: str) -> None:
    """Each name is a server with slots of its own."""
    names = {int(port): name for name, _, port in (each.rpartition("=") for each in served)}
    slots, present = {port: asyncio.Semaphore(SLOTS) for port in names}, Counter()
    sys.modules["torch"] = None  # Or transformers takes seconds to import it.
    tokenizer, chance = load_tokenizer(source), random.Random(0)
    words = [token for token in range(1000, 9000) if re.fullmatch(" [a-z]+", tokenizer.decode([token]))]

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    def script(prompt: str) -> list[int]:
        answer = [*chance.choices(words, k=ANSWER_TOKENS - 1), tokenizer.eos_token_id]
        if "</think>" in prompt:
            return answer
        asked = re.search(QUESTION.format(r"(\d+)"), prompt)
        return chance.choices(words, k=int(asked[1]) if asked else 16) + encode("</think>\n\n") + answer

    async def generate(request: web.Request, body: dict) -> web.StreamResponse:
        prompt = body["prompt"] if isinstance(body["prompt"], str) else tokenizer.decode(body["prompt"])
        tokens, began = script(prompt)[: body["max_tokens"]], time.monotonic()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for step, token in enumerate(tokens, PROMPT_STEPS + 1):
            await asyncio.sleep(began + step / TOKENS_PER_SECOND - time.monotonic())
            await response.write(sse({"choices": [{"text": tokenizer.decode([token]), "token_ids": [token]}]}))
        reason = "stop" if tokens[-1] == tokenizer.eos_token_id else "length"
        await response.write_eof(sse({"choices": [{"text": "", "finish_reason": reason}]}) + b"data: [DONE]\n\n")
        return response

    async def handle(request: web.Request) -> web.StreamResponse:
        port = request.transport.get_extra_info("sockname")[1]
        if request.path == "/metrics":
            counts = {"running": min(present[port], SLOTS), "waiting": max(present[port] - SLOTS, 0)}
            return web.Response(text="".join(f"vllm:num_requests_{name} {count}\n" for name, count in counts.items()))
        if request.method == "GET":
            card = {"id": names[port], "owned_by": "vllm", "root": source, "max_model_len": CONTEXT_TOKENS}
            return web.json_response({"data": [card]})
        body = await request.json()
        if request.path == "/tokenize":
            turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in body.get("messages", []))
            return web.json_response({"tokens": encode(body.get("prompt", f"{turns}<|im_start|>assistant\n<think>\n"))})
        present[port] += 1
        try:
            async with slots[port]:
                return await generate(request, body)
        finally:
            present[port] -= 1

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    listeners = [socket.create_server(("127.0.0.1", port)) for port in names]
    options = {"print": None, "handler_cancellation": True, "shutdown_timeout": 0.1}
    web.run_app(app, sock=listeners, loop=uvloop.new_event_loop(), **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
