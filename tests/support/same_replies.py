"""Sends the corpus to a real server and to the gateway before it, and compares the replies.

The gateway may say more than the server. All else must be equal, or be in `DIFFERENCES`, which the docs repeat.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from .corpus import COMPLETIONS, CORPUS
from .gateway import config_of
from .live_gateway import gateway_before_server
from .servers import MODEL_NAME, fetch

ALL = ".*"
# Patterns for the server, the request's name and the path in the reply, and then the reason.
DIFFERENCES = [
    (ALL, ALL, ".* in whitespace", "Space around a thought, an answer or a call's JSON belongs to the format."),
    (ALL, ALL, "system_fingerprint", "One reply can come from several calls, and several servers."),
    ("llama.*|vllm", "chat-tool-forbidden.*", "usage.*|.*content", "A model that may call no tool is shown none."),
    ("llama.*", "(chat-no-messages|completion-empty).*", "refused", "There is nothing to go on from."),
    ("llama.*", "chat-prefill", ".*content", "A prefill is not repeated, as in the server's own stream."),
    ("llama.*", "chat-schema", "usage.*", "Its chat route lets the model write a code fence, and then drops it."),
    ("llama.*", "completion-logprobs.*", ".*logprobs.content.*", "They have OpenAI's form for Completions."),
    ("llama.*", "completion-two-prompts", "usage.*", "Every prompt is counted, and not only the first."),
    ("llama.*", "completion-.*-streamed", "usage.*", "A stream has usage only if it is asked for."),
    ("llama.*", "response.*", r"(.*\.)?(status|completed_at)|end.type", "A response cut by its limit is incomplete."),
    ("llama.*|sglang", "message-stop.*", ".*stop_reason", "A stop string is reported as stop_sequence."),
    ("llama.*", "message.*", "message_start.*cache_read.*", "The cache's share is known only at the end."),
    ("llama conda-forge", "completion-stop.*", ALL, "Build 9222 ignores a stop string that is not in a list."),
    ("llama conda-forge", "response-thought-streamed", r"response\..*", "Build 9222 does not number a stream's items."),
    ("vllm|sglang", ".*-tool-call.*", ALL, "The gateway reads calls itself, and these servers have no tool parser."),
    ("vllm", ".*-tool-result.*", "served", "With no tool parser it refuses tools."),
    ("vllm|sglang", "chat-(many-stops|required-without-tools).*", "served", "llama-server takes these."),
    ("vllm", "(chat|response|message)-thought-streamed", ALL, "Its olmo3 parser streams this thought as the answer."),
    ("vllm", "chat-prefill-streamed", ".*reasoning", "Its olmo3 parser streams this answer as a thought."),
    ("vllm", ALL, ".*reasoning_tokens", "It counts none where the markers have no tokens of their own."),
    ("vllm", "response.*", ".*(service_tier|tool_choice)", "A setting that was not sent shows OpenAI's default."),
    ("vllm", "response.*", ".*tool_output_tokens", "The gateway runs no tools."),
    ("vllm|sglang", "(response|message)-tool-result.*", ".*(input|total)_tokens", "Tools are as in a chat's prompt."),
    ("sglang", ".*-thought.*", ALL, "Strict thinking keeps the model from spelling an end marker that has no token."),
    ("sglang", ALL, r"metadata\.weight_version.*", "One reply can come from several calls, and several servers."),
    ("sglang", "chat-schema.*", ".*matched_stop", "The id of the EOS is in the report, as eos_token_id."),
    ("sglang", "chat-system-and-parts", "usage.*", "Text parts are joined by a newline, and not by a space."),
    ("sglang", "completion-logprobs.*", ".*text_offset.*", "It gives -1 for every offset."),
    ("sglang", "response.*", ".*phase", "Whether a call will follow a message is not known when it begins."),
    ("sglang", "response.*", r".*(output\.0|item)\.status", "A message cut by the limit is incomplete."),
]

# These change from one reply to the next, so they need only be there.
_VARYING = re.compile(r"(.*\.)?((item_|call_)?id|created|\w+_at|sequence_number|signature|timings\..*|cache\w+_tokens)")
_PIECES = {"content", "reasoning", "reasoning_content", "text", "thinking", "delta", "arguments", "partial_json"}


def send(url, case, stream):
    """The status, and the reply as one object or the error's text."""
    body = {"model": MODEL_NAME, "temperature": 0, "stream": stream, **case.body}
    if not stream:
        body.pop("stream_options", None)
    status, text = fetch(url + case.route, body)
    if status != 200:
        return status, text
    if not stream:
        return status, json.loads(text)
    reply = {}
    for event in map(json.loads, re.findall(r"^data: ?(\{.*)$", text, re.MULTILINE)):
        if (kind := event.get("type")) in ("response.completed", "response.incomplete"):
            event = {"end": event}
        elif kind:  # Responses and Messages name their events, and number their blocks.
            event = {f"{kind}[{event.get('output_index', event.get('index', 0))}]": event}
        reply = _add(reply, event)
    return status, reply


def _add(total, piece, name=""):
    if total is None or piece is None:
        return piece if total is None else total
    if isinstance(piece, dict):
        return total | {key: _add(total.get(key), value, key) for key, value in piece.items()}
    if name in ("choices", "tool_calls"):
        by_index = _add(*({each["index"]: each for each in side} for side in (total, piece)))
        return [by_index[index] for index in sorted(by_index)]
    return total + piece if name in _PIECES or isinstance(piece, list) else piece


def _leaves(value, path=""):
    """Each value under its path. One that is null or empty says nothing, and is left out."""
    if isinstance(value, dict) and "cache_read_input_tokens" in value:  # Anthropic's count is less what was cached.
        value = value | {"input_tokens": value.get("input_tokens", 0) + (value["cache_read_input_tokens"] or 0)}
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(each, f"{path}.{key}" if path else key)
    elif value not in (None, ""):
        yield path, value


def differences(case, bare, ours):
    """Yields each path at which the gateway does not say what the server does, with the two values."""
    if bare[0] != ours[0]:
        yield "served" if ours[0] == 200 else "refused" if bare[0] == 200 else "error", (bare, ours)
    elif bare[0] == 200:
        our_leaves = dict(_leaves(ours[1]))
        for path, value in _leaves(bare[1]):
            our = our_leaves.get(path)
            if our != pytest.approx(value, abs=0.01) and not (our is not None and _VARYING.fullmatch(path)):
                in_space = case.route != COMPLETIONS and _unspaced(path, value) == _unspaced(path, our or "")
                yield f"{path} in whitespace" if in_space else path, (value, our)


def _unspaced(path, value):
    if not isinstance(value, str):
        return value
    return "".join(value.split()) if path.endswith("arguments") else value.strip()


def is_listed(*found):
    return any(all(map(re.fullmatch, row, found)) for row in DIFFERENCES)


class SameReplies:
    """A test file gives the server's `url`, and its name in the table."""

    server: str

    @pytest.fixture(scope="class")
    @classmethod
    def running(cls, url):
        """The answer reserve is a cut too, so it is as small as can be."""
        with gateway_before_server(url, config=config_of("version = 1\nbudget = 1000\nanswer_tokens = 1")) as running:
            yield running

    @pytest.mark.parametrize("name", [name + way for name in CORPUS for way in ("", "-streamed")])
    def test_the_gateway_says_what_the_server_does(self, url, running, name):
        case, stream = CORPUS[name.removesuffix("-streamed")], name.endswith("-streamed")
        with ThreadPoolExecutor() as threads:
            bare, ours = threads.map(lambda each: send(each, case, stream), (url, running.url))
        assert ours[0] < 500 and '"closed_by": "answer_reserve"' not in json.dumps(ours)
        found = dict(differences(case, bare, ours))
        assert {path: values for path, values in found.items() if not is_listed(self.server, name, path)} == {}
