"""The same cases, through every adapter."""

import importlib
import pkgutil
from dataclasses import asdict

import pytest

from support import drivers
from support.cases import CASES


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("engine", [module.name for module in pkgutil.iter_modules(drivers.__path__)])
def test_every_adapter_writes_the_expected_text(engine, name):
    driver, case = importlib.import_module(f"support.drivers.{engine}"), CASES[name]
    if reason := getattr(driver, "EXEMPT", {}).get(name):
        pytest.skip(reason)
    tokenizer, prompt_ids, script, budget, max_tokens = case.arguments()

    response = driver.play(tokenizer, prompt_ids, script, budget, max_tokens, **case.options)

    assert script.text == case.expected
    if response:  # Plug-ins inside a server have no way to send a report.
        assert case.report.items() <= asdict(response.report).items()
        assert response.report.eos_token_id == script.output[-1]
