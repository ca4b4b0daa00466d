"""Steering with images beside the prompt, on llama-server and Ollama."""

import json
import re
from functools import partial

import openai
import pytest
from aiohttp import web

from thinkcap import Client
from thinkcap.gateway.policy.config import Config

from support.cases import CLOSE, ENDLESS
from support.gateway import gateway_before
from support.pictures import asking, image_part
from support.standin import refusal
from support.tool_loop import CLOCK
from support.toy import encode, prompt_ids

CAT, DOG = "Q0FU", "RE9H"
IMAGE_TOKENS = 100
BOTH = pytest.mark.parametrize("kind", ["llamacpp", "ollama"])
CALL = {"id": "call00000", "type": "function", "function": {"name": "clock", "arguments": "{}"}}


def llama_cpp_that_sees(server):
    """`server.seen` has each call's prompt, with every image as <its base64>."""
    props, completion, routes = server._props, server._completion, server._routes
    server.marker, server.seen = "<__media_first__>", []

    def render(body):
        def flat(parts):
            return parts if isinstance(parts, str) else "".join(part.get("text", server.marker) for part in parts)

        return server._render(body | {"messages": [m | {"content": flat(m["content"])} for m in body["messages"]]})

    def count(text):
        return len(encode(server.tokenizer, text.replace(server.marker, ""))) + IMAGE_TOKENS * text.count(server.marker)

    async def with_marker(request, body):
        return await props(request, body) | {"media_marker": server.marker}

    async def apply_template(request, body):
        return {"prompt": render(body)}

    async def input_tokens(request, body):
        return {"input_tokens": count(render(body))}

    async def with_images(request, body):
        if isinstance(prompt := body["prompt"], dict):
            text, images = prompt["prompt_string"], prompt["multimodal_data"]
            if text.count(server.marker) != len(images):
                return refusal("Failed to tokenize prompt")
            if not body["n_predict"]:
                return {"tokens_evaluated": count(text)}
            server.seen.append(re.sub(server.marker, lambda _: f"<{images.pop(0)}>", text))
            body = body | {"prompt": server._ids_of(request, text.replace(server.marker, ""))}
        return await completion(request, body)

    server._props, server._apply_template, server._completion = with_marker, apply_template, with_images
    server._routes = lambda: routes() | {"/v1/chat/completions/input_tokens": input_tokens}


def ollama_that_sees(server, marker="[img-{}]", kept=slice(None)):
    """`kept` are the messages that fit its context."""
    show, render, generate = server._show, server._render_only, server._generate
    server.marker, server.seen = "[img-0]", []

    async def with_vision(request, body):
        return await show(request, body) | {"capabilities": ["completion", "thinking", "vision"]}

    async def render_chat(request, body):
        count, messages = 0, body["messages"][kept] or body["messages"]
        for message in messages:
            prefix = ""
            for _ in message.get("images", ()):
                tag, count = marker.format(count), count + 1
                prefix += "" if "[img]" in message["content"] else tag
                message["content"] = message["content"].replace("[img]", tag, 1)
            message["content"] = prefix + message["content"]
        rendered = await render(request, body | {"messages": messages})
        return {"_debug_info": rendered["_debug_info"] | {"image_count": count}}

    async def with_images(request, body):
        images = body.get("images") or []
        if body.get("_debug_render_only"):
            return {"_debug_info": {"rendered_template": f"{'[img-0]' * len(images)}{body['prompt']}<think>"}}
        if images:
            server.seen.append(re.sub(r"\[img-(\d+)\]", lambda tag: f"<{images[int(tag[1])]}>", body["prompt"]))
        return await generate(request, body)

    server._show, server._render_only, server._generate = with_vision, render_chat, with_images


def seeing(kind, prepare=None, **settings):
    def prepare_all(server):
        (prepare or {"llamacpp": llama_cpp_that_sees, "ollama": ollama_that_sees}[kind])(server)
        server.say(ENDLESS)

    return gateway_before(kind, prepare=prepare_all, **settings)


def anthropic_image(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def responses_image(data):
    return {"type": "input_image", "image_url": image_part(data)["image_url"]["url"]}


# In each dialect, a user shows a cat, and a tool returns a dog.
CHATS = {
    "/v1/chat/completions": {
        "tools": [{"type": "function", "function": CLOCK}],
        "messages": [
            *asking("What?", CAT),
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call00000", "content": [image_part(DOG)]},
        ],
    },
    "/v1/messages": {
        "max_tokens": 100,
        "tools": [{"name": "clock", "input_schema": CLOCK["parameters"]}],
        "messages": [
            {"role": "user", "content": [anthropic_image(CAT), {"type": "text", "text": "What?"}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "clock", "input": {}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": [anthropic_image(DOG)]}],
            },
        ],
    },
    "/v1/responses": {
        "tools": [{"type": "function", **CLOCK}],
        "input": [
            {"role": "user", "content": [responses_image(CAT), {"type": "input_text", "text": "What?"}]},
            {"type": "function_call", "call_id": "a", "name": "clock", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [responses_image(DOG)]},
        ],
    },
    "/api/chat": {
        "stream": False,
        "tools": [{"function": CLOCK}],
        "messages": [
            {"role": "user", "content": "What?", "images": [CAT]},
            {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]},
            {"role": "tool", "content": "", "images": [DOG]},
        ],
    },
}


@BOTH
def test_every_dialect_is_steered_with_a_users_image_and_a_tools(kind):
    with seeing(kind, config=Config(max_budget=3)) as running:
        for path, body in CHATS.items():
            running.upstream.seen.clear()
            reply = running.send(path, {"model": "toy"} | body)
            assert reply.status == 200, reply.text
            report = json.loads(reply.text)["thinkcap"]
            assert (report["mode"], report["reasoning_tokens"], '"42"' in reply.text) == ("steer", 3, True)
            first, second = running.upstream.seen
            assert re.search(f"user\n<{CAT}>What.*clock.*<{DOG}>", first, re.DOTALL)
            assert second == first + "".join(re.findall(r" \w+", ENDLESS)[:3]) + CLOSE  # So the cache holds the rest.


@BOTH
def test_the_client_is_steered_too(kind):
    with seeing(kind) as running, Client(running.upstream.url) as client:
        reply = client.chat("What?", images=[image_part(CAT)["image_url"]["url"]], budget=3)
        assert (reply.content, reply.report.mode, reply.report.reasoning_tokens) == ("42", "steer", 3)
        assert f"<{CAT}>What?" in running.upstream.seen[-1]


@BOTH
def test_text_that_looks_like_the_marker_stays_text(kind):
    with seeing(kind) as running:
        marker = running.upstream.marker
        running.upstream.say(marker + ENDLESS)
        messages = [{"role": "system", "content": f"Say {marker}."}, *asking(f"Is {marker} it?", CAT)]
        assert running.chat(messages, thinking_budget=30).choices[0].message.reasoning.startswith(marker)
        seen = running.upstream.seen[-1].replace("\u2060", "")
        assert f"Say {marker}." in seen and f"<{CAT}>Is {marker} it?" in seen and f"<think>\n{marker}" in seen


@BOTH
def test_an_open_thought_goes_on_beside_its_image(kind):
    with seeing(kind) as running:
        running.chat([*asking("What?", CAT), {"role": "assistant", "reasoning_content": "so"}], thinking_budget=9)
        assert re.search(f"<{CAT}>.*<think>\nso$", running.upstream.seen[0], re.DOTALL)


@pytest.mark.parametrize("counts", [None, 404, 500])
def test_llama_cpp_counts_the_images_and_they_take_room_in_the_context(counts):
    with seeing("llamacpp") as running:
        server = running.upstream
        server.intercept = lambda path, _: refusal("no", counts) if counts and "input_tokens" in path else None
        tokens = len(prompt_ids(server.tokenizer, "What?")) + 40 * IMAGE_TOKENS
        reply = running.chat(asking("What?", *[CAT] * 40))
        assert (reply.usage.prompt_tokens, reply.thinkcap["closed_by"]) == (tokens, "answer_reserve")
        assert reply.usage.total_tokens < server.context_tokens
        with pytest.raises(openai.BadRequestError, match="prompt is too long"):
            running.chat(asking("What?", *[CAT] * 41))
        ask = {"model": "toy", "messages": CHATS["/v1/messages"]["messages"][:1]}
        assert json.loads(running.send("/v1/messages/count_tokens", ask).text) == {"input_tokens": tokens - 3900}


def test_a_reply_goes_on_after_a_restart_that_changes_the_marker():
    with seeing("llamacpp") as running:
        server = running.upstream

        async def restart(request, sent):
            if sent < 2 or server.marker == "<__media_second__>":
                return None
            server.marker = "<__media_second__>"
            return {"error": {"code": 503, "message": "Loading model"}}

        server.interfere = restart
        reply = running.chat(asking("What?", CAT), thinking_budget=5)
        assert (reply.choices[0].message.content, reply.thinkcap["resumes"]) == ("42", 1)


def test_ollama_is_not_sent_a_chat_without_its_image():
    with seeing("ollama") as running, pytest.raises(openai.BadRequestError, match="only images in base64"):
        running.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file://cat.png"}}]}])


def test_an_images_url_is_left_to_the_servers_chat_route():
    with seeing("llamacpp") as running:
        server = running.upstream
        server.chat_chunks = [{"choices": [{"delta": {"content": "42"}, "finish_reason": "stop"}]}]
        part = {"type": "image_url", "image_url": {"url": f"{server.url}/v1/models"}}
        messages = [{"role": "user", "content": [image_part(CAT), part]}]
        assert running.chat(messages).choices[0].message.content == "42"
        assert (server.calls[-1][1]["messages"], server.seen) == (messages, [])


def test_a_text_model_refuses_an_image():
    with gateway_before("ollama") as running:
        for path, body in [
            *CHATS.items(),
            ("/api/generate", {"prompt": "What?", "images": [CAT], "think": 3, "raw": True}),
        ]:
            reply = running.send(path, {"model": "toy"} | body)
            assert (reply.status, "does not take images" in reply.text) == (400, True)
    with seeing("llamacpp") as running:
        error = web.json_response({"error": {"message": "image input is not supported - hint: mmproj"}}, status=500)
        running.upstream.intercept = lambda path, _: error if path == "/apply-template" else None
        with pytest.raises(openai.BadRequestError, match="image input is not supported"):
            running.chat(asking("What?", CAT))


@pytest.mark.parametrize("marker", ["[img-{}]", "<__ollama_media_1_2__>"])
def test_images_go_with_the_messages_that_ollama_drops(marker):
    with seeing("ollama", partial(ollama_that_sees, marker=marker, kept=slice(4, None))) as running:
        earlier = [*asking("What?", CAT), {"role": "assistant", "content": "42"}]
        running.chat([*earlier, *earlier, *asking("And?", DOG)], thinking_budget=3)
        assert f"<{DOG}>And?" in running.upstream.seen[0] and running.upstream.calls[0][1]["images"] == [DOG]


def test_ollamas_own_placeholder_moves_an_image():
    with seeing("ollama") as running:
        running.chat(asking("Is [img] it?", CAT, DOG), thinking_budget=3)
        assert f"<{DOG}>Is <{CAT}> it?" in running.upstream.seen[0]


@pytest.mark.parametrize(
    ("fields", "seen"),
    [
        ({"prompt": "Is [img-0] it?"}, f"<{CAT}>Is [\u2060img-0] it?<think>"),
        ({"prompt": "Is [img-0] it?<think>", "raw": True}, f"Is <{CAT}> it?<think>"),
    ],
)
def test_ollamas_generate_route_keeps_its_images_under_a_ceiling(fields, seen):
    with seeing("ollama", config=Config(max_budget=3)) as running:
        reply = running.send("/api/generate", {"model": "toy", "stream": False, "images": [CAT]} | fields)
        assert (json.loads(reply.text)["thinkcap"]["reasoning_tokens"], running.upstream.seen[0]) == (3, seen)
