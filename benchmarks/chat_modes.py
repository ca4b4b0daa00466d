"""Right answers and tokens in `chat` and `reask`, before a proxy that has only the chat route, beside `steer`.

    llama-server -m smollm3.gguf -c 12288 -np 12 --port 8080
    python benchmarks/chat_modes.py GSM8K/test.jsonl http://127.0.0.1:8080 results.jsonl

Behind the proxy thinkcap has no tokenizer. Sampling is greedy. It resumes from the results file.
"""

import argparse
import asyncio
import json
from pathlib import Path
from statistics import fmean

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from thinkcap import Client, Reply
from thinkcap.tuning.grading import by_number

SYSTEM = (
    "Think thoroughly in a <think> section before you answer. Then give a brief solution, with the result in \\boxed{}."
)


def chat_only_proxy(url: str) -> web.Application:
    async def relay(request: web.Request) -> web.StreamResponse:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            session.request(request.method, url + request.path, data=await request.read()) as reply,
        ):
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
            return response

    app = web.Application()
    app.add_routes([web.get("/v1/models", relay), web.post("/v1/chat/completions", relay)])
    return app


def ask(url: str, mode: str, rows: list[dict], given: argparse.Namespace) -> list[Reply]:
    with Client(url, mode=mode, timeout=3600) as client:
        settings = {"system": SYSTEM, "budget": given.budget, "max_tokens": given.max_tokens, "temperature": 0}
        checkpoint = given.results.with_suffix(f".{mode}.jsonl")
        return client.batch([row["question"] for row in rows], concurrency=12, checkpoint=checkpoint, **settings)


async def main(given: argparse.Namespace) -> None:
    rows = [*map(json.loads, given.file.read_text().splitlines())][given.first : given.first + given.questions]
    async with TestServer(chat_only_proxy(given.url)) as proxy:
        print("| Mode | Right | No answer | Cut | Thought | Completion tokens | Prompt tokens |")
        for mode in ("chat", "reask", "steer"):
            replies = await asyncio.to_thread(
                ask, given.url if mode == "steer" else str(proxy.make_url("")), mode, rows, given
            )
            assert {reply.report.mode for reply in replies} == {mode}
            expected = (row["answer"].rpartition("#### ")[2] for row in rows)
            counts = (
                sum(map(by_number, (reply.content for reply in replies), expected)),
                sum(not reply.content.strip() for reply in replies),
                sum(reply.report.closed_by == "budget" for reply in replies),
                fmean(reply.report.reasoning_tokens for reply in replies),
                fmean(reply.completion_tokens for reply in replies),
                fmean(reply.prompt_tokens for reply in replies),
            )
            print(f"| `{mode}` |", *(f"{count:.0f} |" for count in counts), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, kind in (("file", Path), ("url", str), ("results", Path)):
        parser.add_argument(name, type=kind)
    for name, default in (("--first", 1000), ("--questions", 24), ("--budget", 128), ("--max-tokens", 640)):
        parser.add_argument(name, type=int, default=default)
    asyncio.run(main(parser.parse_args()))
