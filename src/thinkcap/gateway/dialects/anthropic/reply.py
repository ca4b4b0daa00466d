"""Anthropic's Messages API."""

from dataclasses import replace

from thinkcap.chat.events import Begin, Content, Finish, Reasoning, ToolCallDelta
from thinkcap.chat.request import Json
from thinkcap.gateway.dialects.anthropic.request import read_request
from thinkcap.gateway.dialects.base import CountTokens, own_fields, sse, thought_tokens
from thinkcap.gateway.dialects.blocks import Block, BlockDialect
from thinkcap.gateway.dialects.encoded_thought import encode_thought
from thinkcap.gateway.dialects.whole_calls import parsed_arguments
from thinkcap.gateway.errors import HttpError

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_DELTAS = {
    Reasoning: ("thinking_delta", "thinking"),
    Content: ("text_delta", "text"),
    ToolCallDelta: ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Messages(BlockDialect):
    id_prefix = "msg_"

    def __init__(self, body: Json) -> None:
        request = read_request(body)
        self._hides_thought = not request.thinking.shown
        self.request = replace(request, thinking=replace(request.thinking, shown=True))

    @staticmethod
    def error(error: HttpError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def keep_alive(self) -> bytes:
        return sse({"type": "ping"}, "ping")

    def stream_error(self, error: HttpError) -> bytes:
        return sse(self.error(error), "error")

    def _whole(self, begin: Begin, blocks: list[Block], finish: Finish) -> Json:
        content = [each for block in blocks if (each := self._whole_block(block, finish))]
        return _message(self.id, begin) | _ending(finish) | {"content": content, **_totals(finish)}

    def _whole_block(self, block: Block, finish: Finish) -> Json | None:
        if isinstance(block.first, Reasoning):
            shown = "" if self._hides_thought else block.text
            return _empty_block(block) | {"thinking": shown, "signature": self._signature(block)}
        if isinstance(block.first, Content):
            return _empty_block(block) | {"text": block.text}
        arguments = parsed_arguments(block.text, finish)
        return None if arguments is None else _empty_block(block) | {"input": arguments}

    def _signature(self, block: Block) -> str:
        return encode_thought(block.text if self._hides_thought else "")

    def _stream_begin(self, begin: Begin) -> bytes:
        return _event("message_start", message=_message(self.id, begin))

    def _stream_open(self, block: Block) -> bytes:
        return _event("content_block_start", index=block.number, content_block=_empty_block(block))

    def _stream_text(self, block: Block, text: str) -> bytes:
        if self._hides_thought and isinstance(block.first, Reasoning):
            return b""
        kind, field = _DELTAS[type(block.first)]
        return _event("content_block_delta", index=block.number, delta={"type": kind, field: text})

    def _stream_close(self, block: Block, finish: Finish | None) -> bytes:
        stop = _event("content_block_stop", index=block.number)
        if not isinstance(block.first, Reasoning):
            return stop
        signed = {"type": "signature_delta", "signature": self._signature(block)}
        return _event("content_block_delta", index=block.number, delta=signed) + stop

    def _stream_finish(self, finish: Finish) -> bytes:
        return _event("message_delta", delta=_ending(finish), **_totals(finish)) + _event("message_stop")


class CountMessages(Messages, CountTokens):
    def count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}


def _event(kind: str, **fields: object) -> bytes:
    return sse({"type": kind, **fields}, kind)


def _message(message_id: str, begin: Begin) -> Json:
    return {
        "id": message_id,
        "type": "message",
        "role": "assistant",
        "model": begin.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": begin.prompt_tokens, "output_tokens": 0},
    }


def _ending(finish: Finish) -> Json:
    if finish.reason == "stop" and finish.stop_sequence:
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_sequence}
    return {"stop_reason": _STOP_REASONS[finish.reason], "stop_sequence": None}


def _totals(finish: Finish) -> Json:
    """Anthropic's `input_tokens` are only those that were not cached."""
    usage = {
        "input_tokens": finish.prompt_tokens - (finish.cached_tokens or 0),
        "output_tokens": finish.completion_tokens,
        "output_tokens_details": {"thinking_tokens": thought_tokens(finish)},
    }
    if finish.cached_tokens is not None:
        usage["cache_read_input_tokens"] = finish.cached_tokens
    return {"usage": usage, **own_fields(finish)}


def _empty_block(block: Block) -> Json:
    if isinstance(first := block.first, ToolCallDelta):
        return {"type": "tool_use", "id": first.id, "name": first.name, "input": {}}
    if isinstance(first, Reasoning):
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}
