"""No markup in an answer: stray markers, and the headers of a channel format."""

import pytest

from support.cases import ANALYSIS, CLOSE, FINAL
from support.machines import after, finished, steered
from support.script import run_on
from support.toy import encode, toy_tokenizer

EOS, NEXT = "<|im_end|>", "<|end|><|start|>assistant"


@pytest.mark.parametrize("layout", ["pre_opened", "text_markers"])
@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("42</think>", "42"),
        ("42</think", "42"),
        ("42</think> </think>\nso", "42\nso"),
        ("The closing tag is </think>\nso", None),
        ("The tags are <think> and </think>", None),
        ("so:\n\n    <think>\n    we</think>\n\t</think>\n42", None),
        ("> </think>\n42", None),
        ("so `we</think> to\t` we", None),
        ("so `we</think>\n", "so `we\n"),
        ("so `we</think>", "so `we"),
        ("- so\n  we.</think>\n\n42", "- so\n  we.\n\n42"),
        ("so <think>\nwe</think>\n42", "so <think>\nwe\n42"),
        ("so **we**</think>\n42", "so **we**\n42"),
        ("````\n```\n</think>\n```\n````\n</think>\n42", "````\n```\n</think>\n```\n````\n42"),
        ("~~~\n```\n</think>\n~~~~\n</think>\n42", "~~~\n```\n</think>\n~~~~\n42"),
        ("```\nso\n```</think>\n42", "```\nso\n```\n42"),
        ("```\n</think>", None),
        ("so\n</think>\n\n42", "so\n\n42"),
        ("so\n</think>42", "so\n42"),
        ("</think\n\n42", "42"),
        ("so\n<think>\nwe\n</think>\n42", "so\nwe\n42"),
        ("so `</think>` we", None),
        ("so </think> we", None),
        ("so\n</think> ends it", None),
        ("so <think>we</think>\n42", None),
        ("so\n</thinking>", None),
        ("so </", None),
        ("so <tool_call>", None),
        ("```\n<think>\nso\n</think>\n```\n42", None),
        ("```\nso\n```\n</think>\n42", "```\nso\n```\n42"),
        ("<tool_call>{}</tool_call>\n</think>\n", "<tool_call>{}</tool_call>\n"),
    ],
)
def test_stray_markers_are_dropped_and_quoted_ones_stay(layout, written, shown):
    for pieces in ([written], [*written]):
        assert finished(["so", CLOSE, *pieces, EOS], layout).content == (shown or written)


@pytest.mark.parametrize("layout", ["pre_opened", "text_markers"])
@pytest.mark.parametrize(
    "answer",
    ["so </think> we", "so (</think>) we", "so '</think>'", "so\n  <think>\n  </think>", "so **</think>** we"],
)
def test_an_answer_may_talk_about_markers_after_a_forced_close(layout, answer):
    assert steered(run_on(), 3, layout, after_close=answer + EOS)[1].content == answer


def test_emphasis_that_has_ended_does_not_quote_a_marker():
    transcript = after([run_on(5), CLOSE, "so **we**"], budget=5)
    assert not transcript.machine.directive(transcript.state).permits(transcript.machine.end_first_id)


def test_an_end_marker_with_no_start_is_dropped():
    assert finished(f"so{CLOSE}42{EOS}", "tags").content == "so\n\n42"


def test_special_tokens_after_the_answer_are_dropped():
    assert finished("<|channel>thought\nso\n<channel|>42<channel|><|q|><turn|>", "quoted_calls").content == "42"


@pytest.mark.parametrize("layout", ["pre_opened", "text_markers"])
@pytest.mark.parametrize("repeat", ["<think>\n", "\n<think>"])
def test_a_start_marker_that_the_template_has_written_is_free(layout, repeat):
    response = finished(f"{repeat}so we{CLOSE}42{EOS}", layout)
    assert (response.reasoning, response.report.reasoning_tokens) == ("so we", 2)


def test_only_one_repeated_start_marker_is_free():
    assert after("<think>" * 4).response().report.reasoning_tokens == 3


@pytest.mark.parametrize("layout", ["pre_opened", "text_markers"])
def test_no_stump_follows_a_forced_close(layout):
    opening, rest = encode(toy_tokenizer(layout), ["</", "think"])
    closed, answering = (after([run_on(5), CLOSE, *more], layout, budget=5) for more in ([], ["42", "</"]))
    assert not closed.machine.directive(closed.state).permits(opening)
    assert not answering.machine.directive(answering.state).permits(rest)
    assert steered(run_on(), 5, layout, after_close=f"<b>42</b>{EOS}")[1].content == "<b>42</b>"


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<|channel|>final json<|message|>42", "", "42"),
        ("<|channel|>final <|pad|>json<|message|>42", "", "42"),
        ("<|channel|>commentary<|message|>to=42", "", "to=42"),
        ('<|channel|>final {"so": 42}', "", '{"so": 42}'),
        ("<|channel|>final so we add", "", "so we add"),
        ("<|channel|>final Oslo", "", "Oslo"),
        ("to each", "", "to each"),
        (f"<|channel|>analysis so we add{FINAL}42", "so we add", "42"),
        (f"<|channel|>analysis code<|message|>so{FINAL}42", "so", "42"),
        (f"<|channel|>commentary to=assistant{ANALYSIS}so{FINAL}42", "so", "42"),
        (f"{ANALYSIS}so{NEXT}<|channel|>commentary to=assistant<|channel|>final<|message|>42", "so", "42"),
        (f"<|channel|>commentary<|message|>we{NEXT}{ANALYSIS}so{FINAL}42", "so", "we\n\n42"),
        (f"{ANALYSIS}so{FINAL}42<|end|>", "so", "42"),
        ("<|channel|>final to=user<|message|>42", "", "42"),
        (" to=user<|channel|>final<|message|>42", "", "42"),
        ("<|channel|>final?<|message|>42", "", "42"),
        ("<|channel|>FINAL<|message|>42", "", "42"),
        *(
            (f"<|channel|>{name}<|message|>so{FINAL}42", "so", "42")
            for name in ("ANALYSIS", "Analysis", " analysis", "analysis:", "analysis to=assistant")
        ),
        (f"{ANALYSIS}so{FINAL}so `<|end|>` we", "so", "so `<|end|>` we"),
    ],
)
def test_a_header_is_never_shown(text, reasoning, content):
    response = finished(text + "<|return|>", "channels")
    assert (response.reasoning, response.content) == (reasoning, content)


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.add<|channel|>commentary json",
        " to=functions.add<|channel|>analysis",
        "<|channel|>analysis to=functions.add",
        "<|channel|>commentary <|pad|>json to=functions.add",
        "<|channel|>commentary json to=python",
        "<|channel|>commentary to=user_info",
        "<|channel|>commentary to=users.find",
    ],
)
def test_a_message_with_a_recipient_is_a_call_and_keeps_its_header(header):
    call = f"{header}<|message|>{{}}"
    response = finished(f"{ANALYSIS}so{NEXT}{call}<|call|>", "channels", tools=True)
    assert (response.reasoning, response.content, response.report.reasoning_tokens) == ("so", call.lstrip(), 1)
    assert finished(f"<|channel|>commentary<|message|>we{NEXT}{call}<|call|>", "channels").content == f"we{NEXT}{call}"


def test_after_a_forced_close_the_thought_channel_takes_a_call_but_no_thought():
    options = {"layout": "channels", "end": "<|end|>", "tools": True}
    call = " to=functions.add<|channel|>analysis<|message|>{'<|end|>'}"
    assert steered(ANALYSIS + run_on(), 3, after_close=f"{call}<|call|>", **options)[1].content == call.lstrip()
    transcript = after(f"{ANALYSIS}{run_on(3)}{NEXT}<|channel|>analysis", "channels", budget=3, tools=True)
    assert not transcript.machine.directive(transcript.state).permits(*encode(toy_tokenizer("channels"), "<|message|>"))
