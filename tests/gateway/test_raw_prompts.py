"""The text that goes on from a raw prompt."""

import pytest

from support.standin import MODEL


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "written", "fields", "text"),
    [
        ("so we", " add one<|im_end|>", {}, " add one"),
        ("so we", "\n\n add one<|im_end|>", {}, "\n\n add one"),
        ("so we", "\n add one<|im_end|>", {"stop": "\n"}, ""),
        ("so we", "\n\n add", {"max_tokens": 1}, "\n\n"),
        ("so we", "\n<think>\n add</think>\n\n42<|im_end|>", {}, "42"),
        ("so <think>", " add</think>\n\n42<|im_end|>", {}, "42"),
        ("so <think> we</think>", " add one<|im_end|>", {}, " add one"),
    ],
)
def test_leading_space_is_kept_unless_a_thought_comes_first(before, prompt, written, fields, text, stream):
    running = before()
    running.upstream.say(written, None)
    reply = running.client.completions.create(model=MODEL, prompt=prompt, stream=stream, **fields)
    assert "".join(each.choices[0].text for each in (reply if stream else [reply])) == text
