"""OpenAI's Responses API, without stored state."""

import time
from itertools import count

from thinkcap.gateway.dialects.base import report_json, sse
from thinkcap.gateway.dialects.blocks import Block, BlockDialect
from thinkcap.gateway.dialects.openai import OpenAIDialect
from thinkcap.gateway.dialects.responses_request import read_request
from thinkcap.gateway.errors import HttpError
from thinkcap.session.events import Begin, Content, Finish, Reasoning, ToolCall
from thinkcap.session.request import Json

_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}
_UNFINISHED = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ID_PREFIXES = {Reasoning: "rs", Content: "msg", ToolCall: "fc"}
_STREAMS = {Reasoning: "reasoning_text", Content: "output_text", ToolCall: "function_call_arguments"}


class Responses(BlockDialect):
    id_prefix = "resp_"
    error = staticmethod(OpenAIDialect.error)

    def __init__(self, body: Json) -> None:
        self.request, self._names = read_request(body)
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "store": False,
            "truncation": "disabled",
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **{name: usual if body.get(name) is None else body[name] for name, usual in _ECHOED.items()},
        }
        self._sequence = count()

    def stream_error(self, error: HttpError) -> bytes:
        """The official clients raise on the first event, and agents wait for the second."""
        fault = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        failed = self._response | {"status": "failed", "error": fault}
        first = self._event("error", **fault, param=error.param, **self.error(error))
        return first + self._event("response.failed", response=failed)

    def _whole(self, begin: Begin, blocks: list[Block], finish: Finish) -> Json:
        output = [self._item(block, _status(finish if block is blocks[-1] else None)) for block in blocks]
        return self._response | {"model": begin.model, "output": output} | _ending(finish)

    def _stream_begin(self, begin: Begin) -> bytes:
        self._response["model"] = begin.model
        return b"".join(self._event(f"response.{kind}", response=self._response) for kind in ("created", "in_progress"))

    def _stream_open(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        parts = item.get("content", [])
        empty: Json = item | {"content": []} if parts else item
        events = [self._event("response.output_item.added", output_index=block.number, item=empty)]
        return b"".join(events + [self._about(block, "content_part.added", part=part) for part in parts])

    def _stream_text(self, block: Block, text: str) -> bytes:
        return self._about(block, f"{_STREAMS[type(block.first)]}.delta", delta=text)

    def _stream_close(self, block: Block, finish: Finish | None) -> bytes:
        item = self._item(block, _status(finish))
        self._response["output"].append(item)
        whole = {"arguments": block.text, "name": item["name"]} if "arguments" in item else {"text": block.text}
        events = [self._about(block, f"{_STREAMS[type(block.first)]}.done", **whole)]
        events += [self._about(block, "content_part.done", part=part) for part in item.get("content", [])]
        return b"".join([*events, self._event("response.output_item.done", output_index=block.number, item=item)])

    def _stream_finish(self, finish: Finish) -> bytes:
        return self._event(f"response.{_status(finish)}", response=self._response | _ending(finish))

    def _item(self, block: Block, status: str) -> Json:
        head, first = {"id": self._id(block), "status": status}, block.first
        if isinstance(first, ToolCall):
            name = self._names.get(first.name or "", {"name": first.name})
            return head | {"type": "function_call", "call_id": first.id, **name, "arguments": block.text}
        if isinstance(first, Reasoning):
            thought = {"type": "reasoning_text", "text": block.text}
            return head | {"type": "reasoning", "summary": [], "content": [thought]}
        text = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return head | {"type": "message", "role": "assistant", "content": [text]}

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[type(block.first)]}_{self.id.removeprefix(self.id_prefix)}{block.number}"

    def _about(self, block: Block, kind: str, **fields: object) -> bytes:
        if not isinstance(block.first, ToolCall):
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(f"response.{kind}", item_id=self._id(block), output_index=block.number, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        return sse({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)


def _status(finish: Finish | None) -> str:
    return "incomplete" if finish and finish.reason in _UNFINISHED else "completed"


def _ending(finish: Finish) -> Json:
    usage = {
        "input_tokens": finish.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": finish.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": finish.report.reasoning_tokens},
        "total_tokens": finish.prompt_tokens + finish.completion_tokens,
    }
    details = {"reason": _UNFINISHED[finish.reason]} if finish.reason in _UNFINISHED else None
    return {"status": _status(finish), "incomplete_details": details, "usage": usage, "thinkcap": report_json(finish)}
