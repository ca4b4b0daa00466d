"""From a request's sampling parameters to its processor."""

from collections.abc import Mapping
from typing import Any, cast

from thinkcap.core import BudgetError, FormatError, whole_number
from thinkcap.engines._shared.options import Options, format_from, policy_from
from thinkcap.engines.tensorrt_llm.processor import ThinkingBudgetLogitsProcessor, processor_over
from thinkcap.formats.detect import Format
from thinkcap.formats.hub import eos_set
from thinkcap.formats.probing import Block

_THINK_TAG_PARSERS = (
    *("deepseek-r1", "deepseek_v4", "kimi_k2", "kimi_k25", "laguna", "minimax_m2", "minimax_m2_append_think"),
    *("nano-v3", "nemotron-v3", "poolside_v1", "qwen3", "qwen3_5"),
)
_PARSERS = {
    **dict.fromkeys(_THINK_TAG_PARSERS, Block("<think>", "</think>")),
    "gemma4": Block("<|channel>", "<channel|>"),
    "kimi_k3": Block(
        "<|open|>think<|sep|>", "<|close|>think<|sep|>", close="<|close|>think<|sep|><|open|>response<|sep|>"
    ),
    "minimax_m3": Block("<mm:think>", "</mm:think>"),
}
_WHOLE_RESPONSE_GRAMMARS = ("json", "json_object", "regex", "grammar")


def add_thinking_budget_logits_processor(
    sampling_params: Any,
    *,
    reasoning_parser: str | None,
    tokenizer: Any,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> None:
    """Enforce `sampling_params.thinking_token_budget`, after whatever processors the request already has.

    `reasoning_parser` is one of TensorRT-LLM's names, or None to detect the format. `options` are those of every
    adapter. A tokenizer that can only `encode` needs a name, and gives `ThinkingBudgetLogitsProcessor`'s plain cap.
    """
    budget = whole_number("thinking_token_budget", getattr(sampling_params, "thinking_token_budget", None), least=-1)
    existing = getattr(sampling_params, "logits_processor", None)
    others = [] if existing is None else list(existing) if isinstance(existing, list | tuple) else [existing]
    if budget is None or any(isinstance(other, ThinkingBudgetLogitsProcessor) for other in others):
        return
    if tokenizer is None:
        raise BudgetError("thinking_token_budget needs a tokenizer to find the markers; unset skip_tokenizer_init")
    block = _block_of(reasoning_parser)
    # TensorRT-LLM wraps the transformers tokenizer.
    layers = [layer for layer in (getattr(tokenizer, "tokenizer", None), tokenizer) if layer is not None]
    whole = next((each for each in layers if hasattr(each, "get_vocab") and hasattr(each, "special_tokens_map")), None)
    if whole is not None:
        given = cast(Options, options | {"chat_template_kwargs": chat_template_kwargs})
        policy, detected = policy_from(budget, given), _detect(whole, block, _stop_ids(sampling_params), given)
        max_tokens = getattr(sampling_params, "max_tokens", None)
        processor = processor_over(detected.table, policy, max_tokens, detected.files.context_tokens)
    elif options:
        raise BudgetError(f"{', '.join(options)} cannot be kept with ids alone; pass the model's whole tokenizer")
    elif budget >= 0:
        processor = _plain_cap(budget, block, layers)
    else:
        return
    _refuse_conflicts(sampling_params, processor.reasoning_end_token_ids)
    sampling_params.logits_processor = processor if existing is None else [*others, processor]


def _block_of(parser: str | None) -> Block | None:
    if not parser or parser == "auto":
        return None
    if parser.lower() not in _PARSERS:
        raise FormatError(
            f"the reasoning parser {parser!r} is unknown; pass None to detect the format, "
            f"or one of {', '.join(sorted(_PARSERS))}"
        )
    return _PARSERS[parser.lower()]


def _stop_ids(sampling_params: Any) -> frozenset[int]:
    end_id = getattr(sampling_params, "end_id", None)
    return eos_set(None if end_id == -1 else end_id) | eos_set(getattr(sampling_params, "stop_token_ids", None))


def _detect(tokenizer: Any, block: Block | None, stop_ids: frozenset[int], options: Options) -> Format:
    """Where the parser agrees with the model's own files, they say more: Gemma's start marker goes on to a name."""
    detected = format_from(tokenizer, options, stop_ids)
    found = detected.markers
    if block is None or detected.source == "override":
        return detected
    if found and found.start.startswith(block.start) and found.end.startswith(block.end):
        return detected
    return format_from(tokenizer, options | {"start": block.start, "end": block.end, "close": block.close}, stop_ids)


def _plain_cap(budget: int, block: Block | None, layers: list[Any]) -> ThinkingBudgetLogitsProcessor:
    encode = next((layer.encode for layer in reversed(layers) if hasattr(layer, "encode")), None)
    if encode is None:
        raise BudgetError(f"expected a tokenizer; got {type(layers[-1]).__name__}")
    if block is None:
        raise FormatError("this tokenizer shows no vocabulary to detect the markers from; name a reasoning_parser")

    def ids_of(marker: str) -> Any:
        try:
            encoded = encode(marker, add_special_tokens=False)
        except TypeError:  # It has no special tokens to add.
            encoded = encode(marker)
        return getattr(encoded, "ids", encoded)

    return ThinkingBudgetLogitsProcessor(budget, ids_of(block.start), ids_of(block.end))


def _refuse_conflicts(sampling_params: Any, end_ids: list[int]) -> None:
    """The engine applies these after us, and would leave a forced step with no token at all."""
    guide = getattr(sampling_params, "guided_decoding", None)
    if any(getattr(guide, kind, None) for kind in _WHOLE_RESPONSE_GRAMMARS):
        raise BudgetError(
            "guided_decoding would hold the thought and its close to the grammar too; "
            "use a structural_tag that begins after the end marker"
        )
    if set(getattr(sampling_params, "bad_token_ids", None) or ()).intersection(end_ids):
        raise BudgetError("bad_token_ids rules out the end marker, so no thought could close; take it off the list")
