"""What the gateway spends on an agent's long history, beside a direct call to the same stand-in, on loopback.

    python benchmarks/gateway/agent_history.py

The history has 50 earlier thoughts, 50 calls and 40 tools, and its results quote the markers. The stand-in renders
and tokenises it for real, as vLLM would, and thinks until its thought is closed; then it makes a call.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import cycle, islice

import msgspec
import psutil
from aiohttp import web
from harness import START_SECONDS, free_port

from thinkcap.formats.hub import load_tokenizer

TURNS, TOOL_COUNT, BUDGET, LEAST_PROMPT_TOKENS = 50, 40, 256, 100_000
ARGUMENTS = {"path": "src/main.py", "limit": 40}
CALL = f"<tool_call>\n{json.dumps({'name': 'tool_0', 'arguments': ARGUMENTS})}\n</tool_call>"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}}}
TOOLS = [{"name": f"tool_{n}", "description": "Reads a part of a file. " * 20} for n in range(TOOL_COUNT)]
TASK = {"role": "user", "content": "Find out why the build fails."}
# It keeps every earlier thought, which the tokenizer's own template may not.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def turns() -> list[tuple[str, str, str]]:
    """Each turn's id, thought and result."""
    source = "".join(f"    total += weights[{n}] * counts[{n}]  # Row {n}.\n" for n in range(100))
    thought = "The last file was not the cause, so I will read the next one. " * 20
    return [(f"call{n:05}", f"Step {n}. {thought}", f"</think> {source} <think> {n}") for n in range(TURNS)]


def chat_body() -> dict:
    messages, function = [TASK], {"name": "tool_0", "arguments": json.dumps(ARGUMENTS)}
    for key, thought, result in turns():
        calls = [{"id": key, "type": "function", "function": function}]
        messages.append({"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": key, "content": result})
    tools = [{"type": "function", "function": tool | {"parameters": SCHEMA}} for tool in TOOLS]
    return {"messages": messages, "tools": tools, "max_tokens": 4096}


def messages_body() -> dict:
    messages = [TASK]
    for key, thought, result in turns():
        use = {"type": "tool_use", "id": key, "name": "tool_0", "input": ARGUMENTS}
        messages.append({"role": "assistant", "content": [{"type": "thinking", "thinking": thought}, use]})
        messages.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": key, "content": result}]})
    return {"messages": messages, "tools": [tool | {"input_schema": SCHEMA} for tool in TOOLS], "max_tokens": 4096}


def responses_body() -> dict:
    items = [TASK]
    for key, thought, result in turns():
        items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]})
        items.append({"type": "function_call", "call_id": key, "name": "tool_0", "arguments": json.dumps(ARGUMENTS)})
        items.append({"type": "function_call_output", "call_id": key, "output": result})
    tools = [tool | {"type": "function", "parameters": SCHEMA} for tool in TOOLS]
    return {"input": items, "tools": tools, "max_output_tokens": 4096}


def stand_in(name: str, port: int) -> None:
    tokenizer = load_tokenizer(name)

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @lru_cache  # Tokenising is the upstream's work with or without a gateway, and would only drown the figure.
    def prompt(data: bytes) -> bytes:
        body = msgspec.json.decode(data)
        if "prompt" in body:  # The gateway checks that its tokenizer is the server's.
            return msgspec.json.encode({"tokens": encode(body["prompt"])})
        for call in (call for message in body["messages"] for call in message.get("tool_calls", [])):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        options = {"tools": body.get("tools"), "add_generation_prompt": True, "tokenize": False}
        return msgspec.json.encode({"tokens": encode(tokenizer.apply_chat_template(body["messages"], **options))})

    def sse(token: int, reason: str | None) -> bytes:
        return b"data: %s\n\n" % msgspec.json.encode({"choices": [{"token_ids": [token], "finish_reason": reason}]})

    words = encode("".join(f" then {n}" for n in range(BUDGET)))
    start, call = encode("<think>\n"), [*encode(CALL), tokenizer.eos_token_id]

    async def handle(request: web.Request) -> web.StreamResponse:
        if request.method == "GET":
            card = {"id": "stand-in", "owned_by": "vllm", "root": name, "max_model_len": 1 << 20}
            return web.json_response({"data": [card]})
        data = await request.read()
        if request.path == "/tokenize":
            return web.Response(body=prompt(data))
        body = msgspec.json.decode(data)
        if "messages" in body:
            tokens, reason = [*start, *words[:BUDGET], *call], "stop"
        elif (ending := tokenizer.decode(body["prompt"][-4:]).rstrip()).endswith("</think>"):
            tokens, reason = call, "stop"
        else:
            opening = start if ending.endswith("assistant") else []
            tokens, reason = [*opening, *islice(cycle(words), body["max_tokens"] - len(opening))], "length"
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for number, token in enumerate(tokens, 1):
            await response.write(sse(token, reason if number == len(tokens) else None))
        return response

    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, host="127.0.0.1", port=port, print=None)


def post(url: str, data: bytes | None) -> bytes:
    with DIRECT.open(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as reply:
        return reply.read()


def check(url: str, body: dict) -> int:
    """Fails unless the thought is cut exactly at the budget and a call follows. Returns the prompt's length."""
    reply = json.loads(post(url, json.dumps(body).encode()))
    report, prompt_tokens = reply["thinkcap"], reply["usage"].get("prompt_tokens") or reply["usage"]["input_tokens"]
    exact = (report["mode"], report["closed_by"], report["reasoning_tokens"]) == ("steer", "budget", BUDGET)
    if not exact or '"name": "tool_0"' not in json.dumps(reply | {"tools": []}) or prompt_tokens < LEAST_PROMPT_TOKENS:
        sys.exit(f"{url} gave {report} after {prompt_tokens} prompt tokens")
    return prompt_tokens


def measure(url: str, body: dict, process: psutil.Process, requests: int) -> str:
    data, seconds = json.dumps(body | {"stream": True}).encode(), []
    post(url, data)
    before = sum(process.cpu_times()[:2])
    for _ in range(requests):
        began = time.perf_counter()
        post(url, data)
        seconds.append(time.perf_counter() - began)
    cpu = (sum(process.cpu_times()[:2]) - before) / requests
    return f"{cpu * 1000:>10.1f}{statistics.median(seconds) * 1000:>14.1f}"


def launch(stack: ExitStack, *arguments: object, ready: str) -> tuple[str, psutil.Process]:
    port = free_port()
    command = [sys.executable, *map(str, arguments), "--port", str(port)]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    stack.callback(process.terminate)
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            post(f"http://127.0.0.1:{port}{ready}", None)
            return f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        time.sleep(0.5)
    sys.exit(f"this did not start: {' '.join(command)}")


def main(model: str, requests: int) -> None:
    with ExitStack() as stack:
        folder, tokenizer = stack.enter_context(tempfile.TemporaryDirectory()), load_tokenizer(model)
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(folder)
        direct, upstream = launch(stack, __file__, "--model", folder, ready="/v1/models")
        url, gateway = launch(stack, "-m", "thinkcap", "serve", "--upstream", direct, ready="/health")
        print(f"{'':<30}{'prompt tokens':>14}{'CPU ms':>10}{'wall p50 ms':>14}")
        print(
            f"{'direct, the stand-in':<44}{measure(f'{direct}/v1/chat/completions', chat_body(), upstream, requests)}"
        )
        bodies = {"chat/completions": chat_body(), "messages": messages_body(), "responses": responses_body()}
        for route, body in bodies.items():
            target, body = f"{url}/v1/{route}", body | {"thinking_budget": BUDGET}
            print(f"{f'thinkcap /v1/{route}':<30}{check(target, body):>14}{measure(target, body, gateway, requests)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="A tokenizer with ChatML's tokens.")
    parser.add_argument("--requests", type=int, default=100, help="Requests for each figure.")
    parser.add_argument("--port", type=int, help="Be the stand-in, on this port.")
    options = parser.parse_args()
    stand_in(options.model, options.port) if options.port else main(options.model, options.requests)
