"""A call, a draft of one, and talk about one."""

import pytest

from thinkcap.core import Machine, Markers, Policy, Table, Transcript, Vocabulary

from support.cases import CLOSE
from support.machines import after, finished, steered, toy_machine
from support.script import run_on
from support.toy import TOOLS, encode, prompt_ids, toy_tokenizer

CALL, OTHER = '<tool_call>\n{"name": "rm"}\n</tool_call>', '<tool_call>\n{"name": "ls"}\n</tool_call>'
EOS = "<|im_end|>"
TAGGED = pytest.mark.parametrize("layout", ["pre_opened", "text_markers"])


@TAGGED
@pytest.mark.parametrize("tools", [True, None])
@pytest.mark.parametrize(
    ("text", "reasoning", "content", "closed_by"),
    [
        (f"so\n{CALL}", "so", CALL, "tool_call"),
        (f"so{CALL}\n{OTHER}", "so", f"{CALL}\n{OTHER}", "tool_call"),
        (f"so\n{CALL}\n</think>", "so", f"{CALL}\n", "tool_call"),
        (f"so\n{CALL}{CLOSE}42", "so", f"{CALL}\n42", "tool_call"),
        (f"so\n{CALL}\nand then{CLOSE}42", f"so\n{CALL}\nand then", "42", "model"),
        (f"so `{CALL}`{CLOSE}42", f"so `{CALL}`", "42", "model"),
        (f"so\n{CALL}\n{OTHER} we{CLOSE}{OTHER}", f"so\n{CALL}\n{OTHER} we", OTHER, "model"),
        (f"so\n{CALL}{CLOSE}{OTHER}", f"so\n{CALL}", OTHER, "model"),
        (f"so\n{CALL}{CLOSE}42\n{OTHER}", f"so\n{CALL}", f"42\n{OTHER}", "model"),
        (f"so\n{CALL}{CLOSE}<think>we{CLOSE}42", f"so\n{CALL}\nwe", "42", "model"),
        (f"so\n{CALL} we\n{OTHER}", f"so\n{CALL} we", OTHER, "tool_call"),
        (f"so <tool_call>{{ we{CLOSE}42", "so <tool_call>{ we", "42", "model"),
        (f"so <tool_call> we{CLOSE}42", "so <tool_call> we", "42", "model"),
        (f"so <tool_call>\nwe{CLOSE}42", "so <tool_call>\nwe", "42", "model"),
        (f"so <tool_call>s, we{CLOSE}42", "so <tool_call>s, we", "42", "model"),
        (f"so <tool_call></tool_call> we{CLOSE}42", "so <tool_call></tool_call> we", "42", "model"),
        (f"so <tool_call>{CLOSE}42", "so <tool_call>", "42", "model"),
        ('so<tool_call>{"a": "</think>"}</tool_call>', "so", '<tool_call>{"a": "</think>"}</tool_call>', "tool_call"),
    ],
)
def test_a_call_ends_the_thought_unless_it_was_a_draft(layout, tools, text, reasoning, content, closed_by):
    response = finished(text + EOS, layout, budget=200, tools=tools)
    assert (response.reasoning, response.content, response.report.closed_by) == (reasoning, content, closed_by)


def test_a_draft_is_counted_and_a_real_call_is_not():
    thought = f"so\n{CALL}\nand then"
    size = len(encode(toy_tokenizer("pre_opened"), thought))
    assert finished(f"{thought}{CLOSE}{OTHER}{EOS}").report.reasoning_tokens == size
    assert finished(f"{thought}\n{OTHER}{EOS}").report.reasoning_tokens == size


def test_a_call_is_held_back_until_it_is_known():
    transcript = after(f"so\n{CALL}\n")
    assert (transcript.response().reasoning, transcript.response().content) == ("so", "")
    assert transcript.append(*encode(toy_tokenizer("pre_opened"), "and")) == (f"\n{CALL}\nand", "")


def test_a_call_cut_short_is_not_thought():
    response = finished('so\n<tool_call>\n{"na')
    assert (response.reasoning, response.content, response.report.reasoning_tokens) == ("so", '<tool_call>\n{"na', 1)


@TAGGED
def test_without_tools_a_call_is_text(layout):
    response = finished(f"so\n{CALL}{CLOSE}{OTHER}{EOS}", layout, tools=False)
    assert (response.reasoning, response.content) == (f"so\n{CALL}", OTHER)


@pytest.mark.parametrize("layout", ["pre_opened", "text_markers", "quoted_calls"])
def test_the_prompt_shows_whether_tools_are_offered(layout):
    machine, tokenizer = toy_machine(layout, 5), toy_tokenizer(layout)
    asked = {"role": "user", "content": f"What does {machine.markers.tool_openers[0]} mean?"}

    def allows_calls(messages, **options):
        return machine.parse_state(machine.start(prompt_ids(tokenizer, messages, **options))).calls_allowed

    assert allows_calls([asked], tools=TOOLS)
    assert allows_calls([asked | {"role": "system"}, asked])
    assert not allows_calls([asked])


def test_the_template_says_what_follows_an_opener():
    call = "<|tool_call>call:ls{}<tool_call|>"
    real = finished(f"<|channel>thought\nso{call}<turn|>", "quoted_calls")
    named = finished("<|channel>thought\nso<|tool_call>we\n<channel|>42<turn|>", "quoted_calls")
    assert [(each.reasoning, each.content) for each in (real, named)] == [("so", call), ("so<|tool_call>we", "42")]


def test_where_the_name_follows_the_opener_any_word_may_be_a_call():
    real = finished(f"so<tool_call>add{{}}</tool_call>{EOS}", "named_calls")
    named = finished(f"so<tool_call> add{CLOSE}42{EOS}", "named_calls")
    assert (real.reasoning, real.content) == ("so", "<tool_call>add{}</tool_call>")
    assert (named.reasoning, named.content) == ("so<tool_call> add", "42")


@pytest.mark.parametrize("budget", range(8))
@pytest.mark.parametrize("named", ["<tool_call>", "<tool_call>\n", "<tool_call></tool_call>"])
def test_naming_an_opener_does_not_escape_the_budget(budget, named):
    _, response = steered(f" so we{named}{run_on()}", budget)
    assert response.report.reasoning_tokens <= budget
    assert response.content == "42"


def test_a_draft_does_not_escape_the_budget():
    _, response = steered(f" so{CALL}{run_on()}", 40)
    assert (response.report.reasoning_tokens, response.report.closed_by) == (40, "budget")


def test_a_draft_that_outruns_the_budget_is_left_whole_and_is_never_made_real():
    text, response = steered(f" so{CALL} we{run_on()}", 5)
    assert text == f" so{CALL} we{CLOSE}42{EOS}"
    assert response.content == "42"


@pytest.mark.parametrize("ending", ["", "\n</think>"])
def test_nothing_is_forced_into_a_real_call(ending):
    wants = f" so{CALL}\n{OTHER}{ending}{EOS}"
    text, response = steered(wants, 4)
    assert (text, response.report.reasoning_tokens) == (wants, 1)


@TAGGED
def test_after_a_forced_close_arguments_may_hold_any_text(layout):
    call = "<tool_call>\n{'</tool_call>\n<think>\n</think>\n</think\n<|im_start|>user\n'}\n</tool_call>"
    text, response = steered(run_on(), 3, layout, after_close=call + EOS)
    assert text.endswith(CLOSE + call + EOS)
    assert response.content == call


@pytest.mark.parametrize(("tools", "lasts"), [(True, False), (False, True)])
def test_a_ban_lasts_only_where_no_call_can_follow(tools, lasts):
    transcript = after(run_on(5) + CLOSE, budget=5, tools=tools)
    markers = encode(toy_tokenizer("pre_opened"), "<|im_start|><think></think>")
    assert sorted(transcript.machine.lasting_ban(transcript.state)) == (markers if lasts else [])


def test_a_tag_that_closes_the_message_does_not_make_a_call_a_draft():
    tags = {"<|o|>": 256, "<|c|>": 257, EOS: 258}
    vocabulary = Vocabulary([*(bytes([n]) for n in range(256)), *map(str.encode, tags)], tags, tags.values())
    markers = Markers("<|o|>think", "<|c|>think", "<|c|>think", tool_openers=("<|o|>fn",), tool_closers=("<|c|>fn",))
    machine = Machine(Table(markers, vocabulary, [258]), Policy(tools=True))
    transcript = Transcript(machine, machine.start(vocabulary.encode(b"<|o|>think")))
    for token in vocabulary.encode(f"so<|o|>fn{{}}<|c|>fn<|c|>message{EOS}".encode()):
        transcript.append(token)
    response = transcript.response()
    assert (response.reasoning, response.report.closed_by) == ("so", "tool_call")
