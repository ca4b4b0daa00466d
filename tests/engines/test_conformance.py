"""The same cases, through every adapter."""

import importlib
import pkgutil
from dataclasses import asdict
from itertools import groupby

import pytest

from thinkcap import BudgetError
from thinkcap.engines._shared.plugin import Settings

from support import drivers
from support.cases import ANSWER, CASES, CLOSE, PLUG_IN_CASES
from support.plugins import rambler, request_fields
from support.script import run_on
from support.toy import prompt_ids, toy_tokenizer

IN_PROCESS = ["llama_cpp", "mlx", "mlx_draft", "onnxruntime_genai", "onnxruntime_genai_ngram", "transformers"]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("engine", [module.name for module in pkgutil.iter_modules(drivers.__path__)])
def test_every_adapter_writes_the_expected_text(engine, name):
    driver, case = importlib.import_module(f"support.drivers.{engine}"), CASES[name]
    if reason := getattr(driver, "EXEMPT", {}).get(name):
        pytest.skip(reason)
    tokenizer, prompt, script, budget, max_tokens = case.arguments()
    if engine.startswith(("vllm", "sglang")) and name not in PLUG_IN_CASES:
        with pytest.raises(BudgetError, match="a plug-in cannot keep"):
            Settings().policy(request_fields(budget, **case.options))
        return

    response = driver.play(tokenizer, prompt, script, budget, max_tokens, **case.options)

    assert script.text == case.expected
    if response:  # Plug-ins inside a server have no way to send a report.
        assert case.report.items() <= asdict(response.report).items()
        assert response.report.eos_token_id == script.output[-1]
        assert response.prompt_ids == prompt
        assert [token.id for token in response.tokens] == script.output
        assert sum(token.forced for token in response.tokens) == response.report.forced_tokens


@pytest.mark.parametrize("engine", IN_PROCESS)
def test_a_result_says_which_tokens_were_forced(engine):
    tokenizer, driver = toy_tokenizer("pre_opened"), importlib.import_module(f"support.drivers.{engine}")

    response = driver.play(tokenizer, prompt_ids(tokenizer), rambler(tokenizer), 8, 100, message="so then")

    runs = groupby(response.tokens, key=lambda token: token.forced)
    texts = [(forced, tokenizer.decode([token.id for token in run])) for forced, run in runs]
    assert texts == [(False, run_on(5)), (True, f"\nso then{CLOSE}"), (False, ANSWER)]
