import pytest

from thinkcap import ThinkcapError
from thinkcap.chat.request import Thinking
from thinkcap.core import near_miss, pick_options
from thinkcap.gateway.dialects.thinking_fields import take_thinking

BUDGETS = (
    *("thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "think_budget", "max_thinking_tokens"),
    *("reasoning_budget", "reasoning_budget_tokens", "thinking.budget_tokens", "reasoning.max_tokens"),
    *("custom_params.thinking_budget", "vllm_xargs.thinking_budget", "parameters.thinking_budget", "options.think"),
    *("nvext.max_thinking_tokens", "google.thinking_config.thinking_budget"),
    *("generationConfig.thinkingConfig.thinkingBudget", "chat_template_kwargs.reasoning_budget"),
    *("reasoning_max_tokens", "max_reasoning_tokens", "thinkingBudget", "thinking.budgetTokens", "reasoning.budget"),
    *("budget_tokens", "thinking_token_limit", "custom_params.thinking_token_budget"),
)


def nested(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    return value


@pytest.mark.parametrize("path", [*BUDGETS, "think"])
@pytest.mark.parametrize(
    "wrap",
    [lambda path: path, lambda path: f"extra_body.{path}", lambda path: f" {path.replace('.', ' . ')} "],
    ids=["plain", "literal_extra_body", "stray_spaces"],
)
def test_every_budget_spelling(path, wrap):
    thinking, rest = take_thinking(nested(wrap(path), 200) | {"seed": 1})
    assert (thinking.options, thinking.enabled, rest) == ({"budget": 200}, True, {"seed": 1})


@pytest.mark.parametrize(
    ("body", "effort"),
    [
        ({"reasoning_effort": "low"}, "low"),
        ({"reasoning": {"effort": "high", "summary": "auto"}}, "high"),
        ({"thinking": {"effort": "ultra"}}, "max"),
        ({"reasoning_effort": 0.4}, "medium"),
        ({"reasoning_effort": 30}, "low"),
        ({"reasoning_effort": 100}, "max"),
        ({"think": "medium"}, "medium"),
        ({"reasoning_effort": "default"}, None),
        ({"reasoning_effort": "high", "reasoning": {"effort": "low"}}, "low"),
        ({"output_config": {"effort": "xhigh"}}, "xhigh"),
        ({"generationConfig": {"thinkingConfig": {"thinkingLevel": "MINIMAL"}}}, "minimal"),
        ({"extra_body": {"google": {"thinking_config": {"thinking_level": "low"}}}}, "low"),
    ],
)
def test_efforts(body, effort):
    thinking, rest = take_thinking(body)
    assert (thinking.effort, rest) == (effort, {})


@pytest.mark.parametrize(
    "body",
    [
        {"reasoning_effort": "none"},
        {"reasoning_effort": "off"},
        {"enable_thinking": False},
        {"think": False},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
        {"thinking": {"type": "between_tools"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"thinking": False}, "thinking_budget": 0},
        {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "medium"},
        {"thinking_budget": 5, "after_tool_budget": 5, "enable_thinking": "false"},
        {"thinking": "disabled", "reasoning": {"max_tokens": 5}},
    ],
)
def test_off(body):
    thinking, _ = take_thinking(body)
    assert (thinking.enabled, thinking.effort, thinking.options) == (False, None, {})


def test_the_lowest_of_several_budgets_holds():
    body = {"thinking_budget": -1, "reasoning": {"max_tokens": 6}, "extra_body": {"thinking_budget": 5}}
    assert take_thinking(body)[0].options == {"budget": 5}


def test_extra_body_is_merged_under_the_top_level():
    body = {"seed": 1, "nvext": {"a": 1}, "extra_body": {"seed": 2, "top_k": 3, "nvext": {"b": 2}}}
    assert take_thinking(body)[1] == {"seed": 1, "top_k": 3, "nvext": {"a": 1, "b": 2}}


def test_the_plugins_own_fields_are_taken():
    thinking, rest = take_thinking({"vllm_xargs": {"thinking_window": 4, "loop_rescue": 0}})
    assert (thinking.options, rest) == ({"window": 4, "loop_rescue": False}, {})


def test_adaptive_is_not_off():
    assert take_thinking({"thinking": {"type": "adaptive", "budget_tokens": 0}})[0] == Thinking()


def test_absent_zero_and_unlimited_stay_apart():
    assert [take_thinking({"thinking_budget": budget})[0].options.get("budget") for budget in (None, 0, -1)] == [
        None,
        0,
        -1,
    ]


def test_other_peoples_fields_are_left_alone():
    body = {
        "chat_template_kwargs": {"preserve_thinking": True, "clear_thinking": False, "low_effort": True}
        | {"reasoning_effort": "deep", "thinking_effort": "high", "reasoning": "on"},
        "min_thinking_tokens": 5,
        "thinking_budget_min": 5,
        "max_budget": 2.5,
        "budget_id": "b",
        "budget": {},
        "reasoning_split": True,
        "preserve_thinking": True,
        "reasoning_format": "auto",
        "thinking_mode": "deep",
        "reasoning_budget_start_tag": "<a>",
        "reasoning_budget_end_tags": ["<b>"],
        "stream_reasoning": True,
        "custom_params": {"theirs": 1},
        "separate_reasoning": True,
        "metadata": {"budget": "none of ours"},
    }
    assert take_thinking(body) == (Thinking(), body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"thinking_message": "a", "reasoning_budget_message": "b"}, "contradict each other"),
        ({"max_resoning_tokens": 5}, "did you mean max_reasoning_tokens"),
        ({"reasoning_efort": "low"}, "did you mean reasoning_effort"),
        ({"thinking_budget_ratio": 0.5}, "thinking_budget_ratio is not a field"),
        ({"thniking_bugdet": 5}, "did you mean thinking_budget"),
        ({"thinking": {"budgt_tokens": 5}}, "did you mean thinking.budget_tokens"),
        ({"options": {"thinking_budgte": 5}}, "did you mean options.thinking_budget"),
        *(({"thinking_budget": value}, "thinking_budget must be a whole number") for value in (-2, True, 1.5, "5", [])),
        ({"reasoning_effort": "huge"}, "reasoning_effort must be none, minimal"),
        ({"enable_thinking": "maybe"}, "must be true or false"),
        ({"thinking": {"type": []}}, "thinking.type must be one of"),
        (nested(".".join(["options"] * 20), 1), "limit of 16 option objects"),
        ({"extra_body": "x"}, "extra_body must be an object"),
    ],
)
def test_conflicts_near_misses_and_bad_values_are_named(body, message):
    with pytest.raises(ThinkcapError, match=message):
        take_thinking(body)


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("reasoning_effort", "use one of after_tool_budget, answer_"),
        ("min_tokens", "use one of"),
        ("reasoning_budget", "did you mean 'budget'"),
        ("max_new_tokens", "did you mean 'max_tokens'"),
    ],
)
def test_a_hint_names_only_what_is_near(name, cure):
    with pytest.raises(ThinkcapError, match=cure):
        pick_options({name: 1}, others=("max_tokens", "thinking"))


def test_a_minimum_is_not_taken_for_a_maximum():
    assert near_miss("min_thinking_tokens", ("max_thinking_tokens",), "think") is None
