"""OpenAI's Responses API, without stored state."""

import time
from collections import defaultdict
from itertools import count

import msgspec

from thinkcap.chat.events import Begin, Content, Event, Finish, Reasoning, Sampled, ToolCallDelta
from thinkcap.chat.request import Json
from thinkcap.gateway.dialects.base import CountTokens, own_fields, sse, thought_tokens
from thinkcap.gateway.dialects.blocks import Block, BlockDialect
from thinkcap.gateway.dialects.custom_tools import input_in
from thinkcap.gateway.dialects.encoded_thought import encode_thought
from thinkcap.gateway.dialects.openai.logprobs import AnswerTokens, LogprobsWriter
from thinkcap.gateway.dialects.openai.reply import OpenAIDialect
from thinkcap.gateway.dialects.responses.request import read_request
from thinkcap.gateway.dialects.responses.settings import repeated_settings
from thinkcap.gateway.dialects.responses.tools import SEARCH
from thinkcap.gateway.errors import HttpError

_UNFINISHED = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ID_PREFIXES = {Reasoning: "rs", Content: "msg", ToolCallDelta: "fc"}


class Responses(BlockDialect):
    id_prefix = "resp_"
    error = staticmethod(OpenAIDialect.error)

    def __init__(self, body: Json) -> None:
        self._read = read_request(body)
        self.request = self._read.request
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "store": False,
            "background": False,
            "truncation": "disabled",
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "previous_response_id", "usage")),
            **repeated_settings(self._read.served),
        }
        self._sequence = count()
        self._logprobs: dict[int, list[Json]] = defaultdict(list)  # The key is a text block's number.

    def stream(self, event: Event) -> bytes:
        if isinstance(event, Sampled):
            self._tokens.add(event.token)
            return b""
        return super().stream(event)

    def keep_alive(self) -> bytes:
        return self._event("response.in_progress", response=self._response | {"output": []})

    def stream_error(self, error: HttpError) -> bytes:
        """The official clients raise on the first event, and agents wait for the second."""
        fault = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        failed = self._response | {"status": "failed", "error": fault}
        first = self._event("error", **fault, param=error.param, **self.error(error))
        return first + self._event("response.failed", response=failed)

    def _whole(self, begin: Begin, blocks: list[Block], finish: Finish) -> Json:
        self._start(begin)
        for token in finish.tokens if self.request.wants_tokens else ():
            self._tokens.add(token)
        for block in blocks:
            self._add_logprobs(block, block.text)
        output = [self._item(block, _status(finish if block is blocks[-1] else None)) for block in blocks]
        return self._response | {"output": output} | _ending(finish)

    def _stream_begin(self, begin: Begin) -> bytes:
        self._start(begin)
        return b"".join(self._event(f"response.{kind}", response=self._response) for kind in ("created", "in_progress"))

    def _stream_open(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        empty: Json = item | {name: [] for name in ("content", "summary") if name in item}
        added = self._event("response.output_item.added", output_index=block.number, item=empty)
        return added + self._parts(block, item, "added")

    def _stream_text(self, block: Block, text: str) -> bytes:
        if self._tool_type(block) in ("custom", SEARCH):
            return b""  # Such a call is read from its arguments, and is sent once they are whole.
        return self._texts(block, "delta", self._add_logprobs(block, text), delta=text)

    def _stream_close(self, block: Block, finish: Finish | None) -> bytes:
        item = self._item(block, _status(finish))
        self._response["output"].append(item)
        if self._tool_type(block) == SEARCH:
            texts = b""
        elif self._tool_type(block) == "custom":
            texts = self._texts(block, "delta", delta=item["input"]) + self._texts(block, "done", input=item["input"])
        elif isinstance(block.first, ToolCallDelta):
            texts = self._texts(block, "done", arguments=block.text, name=item["name"])
        else:
            texts = self._texts(block, "done", self._logprobs[block.number], text=block.text)
        parts = self._parts(block, item, "done")
        return texts + parts + self._event("response.output_item.done", output_index=block.number, item=item)

    def _stream_finish(self, finish: Finish) -> bytes:
        timings = {"timings": finish.timings} if finish.timings else {}  # Where llama-server puts them.
        return self._event(f"response.{_status(finish)}", response=self._response | _ending(finish), **timings)

    def _start(self, begin: Begin) -> None:
        self._response["model"] = begin.model
        self._tokens = AnswerTokens(begin.vocabulary)
        self._writer = LogprobsWriter(begin.vocabulary, self.request.logprobs or 0)

    def _add_logprobs(self, block: Block, text: str) -> list[Json]:
        if not self.request.wants_tokens or not isinstance(block.first, Content):
            return []
        entries = self._writer.scored(self._tokens.spelling(text))
        self._logprobs[block.number] += entries
        return entries

    def _tool_type(self, block: Block) -> str | None:
        tool = self._read.tools.get(block.first.name or "") if isinstance(block.first, ToolCallDelta) else None
        return tool.type if tool else None

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        first, text = block.first, block.text
        if isinstance(first, ToolCallDelta):
            item["call_id"], tool = first.id, self._read.tools.get(first.name or "")
            if tool and tool.type == SEARCH:
                return {"type": "tool_search_call", **item, "execution": "client", "arguments": _search_in(text)}
            item |= (
                {"namespace": tool.namespace, "name": tool.name} if tool and tool.namespace else {"name": first.name}
            )
            if tool and tool.type == "custom":
                return {"type": "custom_tool_call", **item, "input": input_in(text)}
            return {"type": "function_call", **item, "arguments": text}
        if isinstance(first, Reasoning):
            item["summary"] = [{"type": "summary_text", "text": text}] if self._read.summarises else []
            if status != "in_progress":  # Some clients send back no thought without it.
                item["encrypted_content"] = encode_thought(text)
            return {"type": "reasoning", **item, "content": [{"type": "reasoning_text", "text": text}]}
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs[block.number]}
        return {"type": "message", **item, "role": "assistant", "content": [part]}

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[type(block.first)]}_{self.id.removeprefix(self.id_prefix)}{block.number}"

    def _parts(self, block: Block, item: Json, step: str) -> bytes:
        """The events that open or close an item's parts."""
        content = (self._about(block, f"content_part.{step}", content_index=0, part=p) for p in item.get("content", ()))
        summary = (
            self._about(block, f"reasoning_summary_part.{step}", summary_index=0, part=p)
            for p in item.get("summary", ())
        )
        return b"".join((*content, *summary))

    def _texts(self, block: Block, step: str, logprobs: list[Json] | None = None, **fields: object) -> bytes:
        """The events that carry a piece of an item's text, or all of it."""
        if isinstance(block.first, ToolCallDelta):
            kind = "custom_tool_call_input" if self._tool_type(block) == "custom" else "function_call_arguments"
            return self._about(block, f"{kind}.{step}", **fields)
        if isinstance(block.first, Content):
            return self._about(block, f"output_text.{step}", content_index=0, logprobs=logprobs, **fields)
        events = self._about(block, f"reasoning_text.{step}", content_index=0, **fields)
        if self._read.summarises:
            events += self._about(block, f"reasoning_summary_text.{step}", summary_index=0, **fields)
        return events

    def _about(self, block: Block, kind: str, **fields: object) -> bytes:
        return self._event(f"response.{kind}", item_id=self._id(block), output_index=block.number, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        return sse({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)


class CountResponses(Responses, CountTokens):
    def count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}


def _search_in(arguments: str) -> object:
    """Text that is not JSON goes to the client as it is."""
    try:
        return msgspec.json.decode(arguments or "{}")
    except (msgspec.DecodeError, RecursionError):
        return arguments


def _status(finish: Finish | None) -> str:
    return "incomplete" if finish and finish.reason in _UNFINISHED else "completed"


def _ending(finish: Finish) -> Json:
    usage = {
        "input_tokens": finish.prompt_tokens,
        "input_tokens_details": {"cached_tokens": finish.cached_tokens or 0, "cache_write_tokens": 0},
        "output_tokens": finish.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": thought_tokens(finish)},
        "total_tokens": finish.prompt_tokens + finish.completion_tokens,
    }
    details = {"reason": _UNFINISHED[finish.reason]} if finish.reason in _UNFINISHED else None
    ending = {"completed_at": None if details else int(time.time()), "incomplete_details": details}
    return {"status": _status(finish), **ending, "usage": usage, **own_fields(finish)}
