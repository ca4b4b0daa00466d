"""Reads the events of a server's own chat route, which has told the thought and the calls from the answer."""

from thinkcap.chat.generation import CallPiece, Chunk, Parsed
from thinkcap.chat.logprobs import read_step
from thinkcap.chat.request import Json
from thinkcap.core import Fault, FinishReason, Token, UpstreamError, Vocabulary

THOUGHT_NAMES = ("reasoning_content", "reasoning", "thinking", "reasoning_text")
_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("length", "max_tokens", "model_length", "model_context_window_exceeded", "repetition"), "length"),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("content_filter", "sensitive"), "content_filter"),
}
_FAILURES = ("abort", "error", "cancelled", "timeout", "network_error", "insufficient_system_resource")


def finish_reason(given: str | None) -> FinishReason | None:
    """OpenAI's name for it. Servers have many for an ordinary end, such as `eos` and `eos_token`."""
    if not given or given == "null":  # As KoboldCpp and DashScope spell it.
        return None
    if given in _FAILURES:
        raise UpstreamError(f"the upstream gave up on the request: {given}", kind=Fault.FAILED)
    return _REASONS.get(given, "stop")


def read_chat_event(vocabulary: Vocabulary, event: Json) -> Chunk:
    choice, usage = (event.get("choices") or [{}])[0], event.get("usage") or {}
    delta = choice.get("delta") or {}
    thought, text = _texts(delta.get("content"))
    parsed = Parsed(
        reasoning=next(filter(None, map(delta.get, THOUGHT_NAMES)), thought),
        calls=[*map(_call_piece, delta.get("tool_calls") or ())],
        finish_reason=finish_reason(choice.get("finish_reason")),
        completion_tokens=usage.get("completion_tokens"),
        reasoning_tokens=(usage.get("completion_tokens_details") or usage).get("reasoning_tokens"),
        prompt_ids=event.get("prompt_token_ids"),
        report=event.get("thinkcap"),
    )
    return Chunk(
        _tokens(choice, vocabulary),
        text=text,
        prompt_tokens=usage.get("prompt_tokens"),
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        timings={name: value for name, value in (event.get("timings") or {}).items() if value is not None},
        parsed=parsed,
    )


def thought_name(event: Json) -> str | None:
    delta = (event.get("choices") or [{}])[0].get("delta") or {}
    return next(filter(delta.get, THOUGHT_NAMES), None)


def _texts(content: str | list[Json] | None) -> tuple[str, str]:
    """The thought and the answer. Mistral sends both as a list of parts."""
    if not isinstance(content, list):
        return "", content or ""
    thought = "".join(inner.get("text", "") for part in content for inner in part.get("thinking", ()))
    return thought, "".join(part.get("text", "") for part in content)


def _call_piece(call: Json) -> CallPiece:
    function = call.get("function") or {}
    return CallPiece(call.get("index", 0), function.get("arguments") or "", call.get("id"), function.get("name"))


def _tokens(choice: Json, vocabulary: Vocabulary) -> list[Token]:
    ids, steps = choice.get("token_ids") or [], (choice.get("logprobs") or {}).get("content") or []
    if len(ids) == len(steps):
        steps = [step | {"id": token} for step, token in zip(steps, ids, strict=True)]
    return [each for step in steps for each in read_step(step, vocabulary)] or [*map(Token, ids)]
