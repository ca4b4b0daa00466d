import pytest

from thinkcap import ThinkcapError
from thinkcap.chat.request import Thinking
from thinkcap.gateway.dialects.thinking_fields import BUDGETS, take_thinking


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
    assert take_thinking(nested(wrap(path), 200) | {"seed": 1}) == (
        Thinking({"budget": 200}, enabled=True),
        {"seed": 1},
    )


@pytest.mark.parametrize(
    ("body", "effort"),
    [
        ({"reasoning_effort": "low"}, "low"),
        ({"reasoning": {"effort": "high", "summary": "auto"}}, "high"),
        ({"thinking": {"effort": "ultra"}}, "max"),
        ({"reasoning_effort": 0.4}, "medium"),
        ({"think": "medium"}, "medium"),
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
    ],
)
def test_off(body):
    assert take_thinking(body)[0].enabled is False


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
        "chat_template_kwargs": {"preserve_thinking": True, "clear_thinking": False},
        "custom_params": {"theirs": 1},
        "separate_reasoning": True,
        "metadata": {"budget": "none of ours"},
    }
    assert take_thinking(body) == (Thinking(), body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"thinking_budget": 5, "reasoning": {"max_tokens": 6}}, "thinking_budget and reasoning.max_tokens contradict"),
        ({"thinking_budget": 5, "enable_thinking": False}, "enable_thinking and thinking_budget contradict"),
        ({"reasoning_effort": "low", "think": "high"}, "reasoning_effort and think contradict"),
        ({"thinking_budget": 5, "extra_body": {"thinking_budget": 6}}, "thinking_budget is given twice"),
        ({"thinking_budget_token": 5}, "thinking_budget_token is not .* did you mean thinking_budget_tokens"),
        ({"thinkingBudget": 5}, "did you mean thinking_budget"),
        ({"thniking_bugdet": 5}, "did you mean thinking_budget"),
        ({"budget_tokens": 5}, "budget_tokens is not"),
        ({"min_thinking_tokens": 5}, "min_thinking_tokens is not"),
        ({"thinking": {"tokens": 5}}, "did you mean thinking.budget_tokens"),
        ({"custom_params": {"thinking_token_budget": 5}}, "did you mean custom_params.thinking_budget"),
        ({"options": {"thinking_budgte": 5}}, "did you mean options.thinking_budget"),
        *(({"thinking_budget": value}, "thinking_budget must be a whole number") for value in (-2, True, 1.5, "5", [])),
        ({"reasoning_effort": "huge"}, "reasoning_effort must be none, minimal"),
        ({"enable_thinking": "false"}, "must be true or false"),
        ({"thinking": {"type": []}}, "thinking.type must be one of"),
        ({"extra_body": "x"}, "extra_body must be an object"),
    ],
)
def test_conflicts_near_misses_and_bad_values_are_named(body, message):
    with pytest.raises(ThinkcapError, match=message):
        take_thinking(body)
