"""Trial answers, from a request's fields to each kind of server and back."""

import openai
import pytest
from aiohttp import web

from thinkcap import BudgetError, Client
from thinkcap.engines._shared.options import policy_from
from thinkcap.engines._shared.plugin import Settings

from support.gateway import add_up, eventually, gateway_before
from support.live_gateway import metric
from support.servers import fetch
from support.thinker import thinker_folder
from support.trials import SENTENCES, THOUGHT, TRIALS, check_trials_leave_no_trace, sure_after


@pytest.mark.parametrize("kind", ["llamacpp", "vllm", "sglang", "ollama"])
def test_a_sure_trial_closes_the_thought_and_leaves_no_text(before, kind):
    running = before(kind)
    running.upstream.writes = sure_after(running.upstream, 3)
    reply = running.chat(temperature=0.9, **TRIALS)
    message, report = reply.choices[0].message, reply.thinkcap
    assert (message.reasoning_content, message.content) == ("".join(SENTENCES[:3]).strip(), "42")
    assert (report["closed_by"], report["trials"]) == ("trial", 3)
    bodies = [body.get("options", body) for _, body, _ in running.upstream.calls]
    assert [body["temperature"] for body in bodies] == [0.9, 0] * 3 + [0.9]
    assert add_up(running.chat(stream=True, **TRIALS))[:2] == (message.reasoning_content, "42")


def test_the_metrics_count_trials():
    with gateway_before("vllm") as running:
        running.upstream.writes = sure_after(running.upstream, 2)
        spent = running.chat(**TRIALS).thinkcap["trial_tokens"]
        eventually(lambda: "thinkcap_trials_total{" in fetch(f"{running.url}/metrics")[1])
        assert metric(running.url, "thinkcap_trials_total") == 2
        assert metric(running.url, "thinkcap_trial_tokens_total") == spent > 2


def test_a_failed_trial_does_not_fail_the_request(before, caplog):
    running = before()
    running.upstream.writes = sure_after(running.upstream, 1)

    async def refuse_trials(request, sent):
        return web.json_response({"error": "no"}, status=400) if "logprobs" in await request.json() else None

    running.upstream.interfere = refuse_trials
    reply = running.chat(**TRIALS)
    assert (reply.choices[0].message.reasoning_content, reply.thinkcap["trials"]) == (THOUGHT.strip(), 2)
    assert "a trial failed" in caplog.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"trial_threshold": 99}, "trial_threshold must be a number from 0 to 1"),
        ({"trial_threshold": 0.9, "trial_every": 0}, "trial_every must be"),
        ({"trial_every": 8}, "trial_every does nothing without trial_threshold"),
        ({"trial_text": "So"}, "trial_text does nothing without trial_threshold"),
        ({"trial_treshold": 0.9}, "did you mean trial_threshold"),
    ],
)
def test_a_bad_option_is_refused(before, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        before().chat(**fields)


def test_defaults_and_a_request_make_up_the_options_between_them(before, caplog):
    upstream = before().upstream
    upstream.writes = sure_after(upstream, 1)
    rest = {name: value for name, value in TRIALS.items() if name != "trial_threshold"}
    with Client(upstream.url, **rest) as client:
        assert (client.chat("?", trial_threshold=0.7).report.closed_by, caplog.messages) == ("trial", [])
        assert client.chat("?").report.trials == 0
        assert "trial_every is set but trial_threshold is not" in caplog.text
    with Client(upstream.url, trial_threshold=0.7) as client:
        assert client.chat("?", **rest).report.closed_by == "trial"
        assert client.chat("?", trial_threshold=0, **rest).report.trials == 0


@pytest.mark.parametrize(("name", "value"), TRIALS.items())
def test_an_adapter_or_a_plugin_refuses_trials(name, value):
    with pytest.raises(BudgetError, match=f"cannot keep {name}"):
        policy_from(8, {name: value})
    with pytest.raises(BudgetError, match=f"cannot keep {name}"):
        Settings().policy({"thinking_budget": 8, name: value})


def test_delegate_mode_refuses_trials():
    with gateway_before("vllm", mode="delegate") as running, pytest.raises(openai.BadRequestError, match="needs a cut"):
        running.chat(trial_threshold=0.9)


def test_the_embedded_engine_makes_trials_from_its_cache(caplog):
    check_trials_leave_no_trace(thinker_folder(), caplog)
