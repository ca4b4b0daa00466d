import pytest

from support.cases import ANALYSIS, CLOSE, FINAL
from support.machines import after


@pytest.mark.parametrize(
    ("layout", "text", "reasoning", "content", "finish_reason", "count"),
    [
        ("tags", f"<think>\nso we{CLOSE}42\n<|im_end|>", "so we", "42\n", "stop", 2),
        ("tags", "42 we<|endoftext|>", "", "42 we", "stop", 0),
        ("tags", f"<think>so</think><think>we{CLOSE}42", "so\nwe", "42", "length", 2),
        ("tags", f"<think>so{CLOSE}A <think> tag", "so", "A <think> tag", "length", 1),
        ("tags", "<think>so\n<tool_call>{}</tool_call><|im_end|>", "so", "<tool_call>{}</tool_call>", "stop", 1),
        ("text_markers", ["so", " </", "th", "ink", ">\n", "42"], "so", "42", "length", 1),
        ("text_markers", "so </th", "so </th", "", "length", 4),
        ("channels", f"{ANALYSIS}兔{FINAL}42<|return|>", "兔", "42", "stop", 3),
        ("channels", "<|channel|>final<|message|>42<|return|>", "", "42", "stop", 0),
        ("named_channel", "<|channel>thought\nso\n<channel|>42<turn|>", "so", "42", "stop", 1),
    ],
)
def test_splits_and_counts(layout, text, reasoning, content, finish_reason, count):
    transcript = after(text, layout)
    transcript.finish()
    response = transcript.response()
    assert (response.reasoning, response.content, response.finish_reason) == (reasoning, content, finish_reason)
    assert response.report.reasoning_tokens == count


def test_unclosed_block_is_reasoning_only():
    transcript = after("so we add")
    transcript.finish()
    assert transcript.response().to_dict() == {
        "reasoning": "so we add",
        "content": "",
        "finish_reason": "length",
        "report": {
            "requested_budget": 100,
            "budget": 100,
            "reasoning_tokens": 3,
            "forced_tokens": 0,
            "eos_token_id": None,
            "closed_by": None,
            "mode": None,
            "trials": 0,
            "trial_tokens": 0,
            "estimated": False,
            "resumes": 0,
        },
    }


def test_id_beyond_the_tokenizer_counts_and_shows_nothing():
    transcript = after("so")
    assert transcript.append(100_000) == ("", "")
    assert transcript.response().report.reasoning_tokens == 2
