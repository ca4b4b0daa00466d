"""The operator's settings and a request's fields, as both server plug-ins read them."""

import subprocess
import sys

import pytest

from thinkcap import BudgetError, FormatError, ModelError
from thinkcap.core import Policy
from thinkcap.engines._shared.plugin import Settings

from support.plugins import environment
from support.toy import toy_tokenizer


def settings(**values):
    with environment(**values):
        return Settings.from_environment()


@pytest.mark.parametrize(
    ("default", "most", "asked", "in_force"),
    [
        (None, None, 0, 0),
        (None, None, -1, -1),
        (7, None, None, 7),
        (7, None, 0, 0),
        (7, None, -1, -1),
        (-1, -1, None, -1),
        (None, 9, None, 9),
        (7, 9, 8, 8),
        (7, 9, 100, 9),
        (7, 9, -1, 9),
        (70, 9, None, 9),
    ],
)
def test_the_request_outranks_the_default_but_not_the_maximum(default, most, asked, in_force):
    policy = settings(budget=default, max_budget=most).policy({"thinking_budget": asked})
    assert policy.ceiling == Policy(in_force).ceiling


def test_a_request_that_names_no_budget_is_left_alone():
    others = {"session_id": "a", "thinking": True, "thinking_mode": "on", "max_tokens": 3, "thinking_tools": 1}
    assert settings().policy(others) is None


def test_every_field_reaches_the_policy():
    fields = {"thinking_budget": 9, "answer_tokens": 5, "thinking_window": 0, "thinking_tools": 1}
    assert settings().policy(fields) == Policy(9, answer_tokens=5, window=0, tools=True)


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        *(({"thinking_budget": bad}, "thinking_budget must be a whole") for bad in (-2, 1.5, "9", True, [9])),
        ({"thinking_budget": 9, "thinking_window": -1}, "thinking_window must be"),
        ({"thinking_budget": 9, "answer_tokens": 0}, "answer_tokens must be"),
        ({"thinking_budget": 9, "thinking_tools": "yes"}, "thinking_tools must be"),
        ({"thinking_budget": 9, "think_seconds": 0}, "cannot keep think_seconds"),
        ({"thinking_budget": 9, "thinking_message": "so"}, "cannot keep thinking_message"),
        ({"answer_tokens": 9}, "need a thinking_budget"),
        *(
            ({name: 9}, "did you mean 'thinking_budget'")
            for name in (" thinking_budget", "thinking_budgt", "thinkingBudget", "reasoning_budget", "budget_tokens")
        ),
        ({"answer_token": 9}, "did you mean 'answer_tokens'"),
    ],
)
def test_a_bad_field_is_refused_by_name(fields, says):
    with pytest.raises(BudgetError, match=says):
        settings().policy(fields)


@pytest.mark.parametrize("value", ["many", "1.5", "-2"])
def test_a_bad_setting_is_refused_by_name(value):
    with pytest.raises(BudgetError, match="THINKCAP_MAX_BUDGET must be a whole number"):
        settings(max_budget=value)


def test_a_model_without_markers_needs_them_named():
    with pytest.raises(FormatError, match="THINKCAP_START"):
        settings().compile(toy_tokenizer("plain"), None)
    machine = settings(start="<a>", end="</a>", close="</a>\n").compile(toy_tokenizer("plain"), None)
    assert machine.table.markers.close == "</a>\n"


def test_a_tokenizer_whose_markers_lie_beyond_the_logits_is_refused():
    with pytest.raises(FormatError, match="use the model's own tokenizer"):
        settings().compile(toy_tokenizer("tags"), None, width=256)


def test_a_server_without_a_tokenizer_is_refused():
    with pytest.raises(ModelError, match="--skip-tokenizer-init"):
        settings().compile(None, None)


def test_the_entry_point_imports_nothing_heavy_in_a_server_that_did_not_ask():
    code = (
        "import os, sys; os.environ.pop('SGLANG_PLUGINS', None); from thinkcap.engines.sglang import register; "
        "register(); print({'numpy', 'sglang', 'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
