"""Rollouts over a server. tests/engines/live/test_trl.py trains with the real thing."""

from types import SimpleNamespace

import pytest

from thinkcap import BudgetError, Client, ContextError, RequestError
from thinkcap.training import rollout_func

from support.cases import CLOSE, ENDLESS
from support.gateway import QUESTION, stand_in
from support.toy import prompt_ids

SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}
TRAINER = SimpleNamespace(args=SimpleNamespace(max_completion_length=40, chat_template_kwargs=None, **SAMPLING))


def test_the_mask_is_0_on_the_forced_tokens_alone():
    with stand_in("vllm") as server, Client(server.url) as client:
        server.say(ENDLESS)
        rollouts = rollout_func(client, budget=3)
        columns = rollouts([QUESTION, QUESTION], TRAINER)
        with pytest.raises(ContextError):
            rollouts([QUESTION, [{"role": "user", "content": "so " * 5000}]], TRAINER)
        with pytest.raises(RequestError, match="lists of messages"):
            rollouts(["Once upon a time"], TRAINER)
    assert columns["prompt_ids"] == [prompt_ids(server.tokenizer)] * 2
    assert columns["env_mask"] == [[1, 1, 1, 0, 0, 0, 1, 1]] * 2
    assert columns["logprobs"][0] == [-0.25, -0.25, -0.25, 0, 0, 0, -0.25, -0.25]
    assert server.tokenizer.decode(columns["completion_ids"][0][3:]) == f"{CLOSE}42<|im_end|>"
    assert [response.content for response in columns["thinkcap"]] == ["42", "42"]


def test_a_server_that_takes_only_text_is_refused():
    with stand_in("ollama") as server, Client(server.url, model="toy") as client:
        server.say(ENDLESS)
        with pytest.raises(RequestError, match="takes token ids"):
            rollout_func(client, budget=3)([QUESTION], TRAINER)


def test_a_trainer_with_tools_is_refused():
    with pytest.raises(RequestError, match="tools cannot be used with rollout_func"):
        rollout_func(budget=3)([QUESTION], SimpleNamespace(args=TRAINER.args, tools=[len]))


@pytest.mark.parametrize(
    ("content", "settings", "param"),
    [
        ([{"type": "image", "image": object()}, {"type": "text", "text": "so"}], {}, "prompts"),
        ("so", {"generation_kwargs": {"min_tokens": 5}}, "generation_kwargs"),
        ("so", {"vllm_structured_outputs_regex": "[0-9]+"}, "vllm_structured_outputs_regex"),
    ],
)
def test_what_a_server_would_not_get_is_refused(content, settings, param):
    trainer = SimpleNamespace(args=SimpleNamespace(**vars(TRAINER.args), **settings))
    with stand_in("vllm") as server, Client(server.url) as client, pytest.raises(RequestError) as refused:
        rollout_func(client, budget=3)([[{"role": "user", "content": content}]], trainer)
    assert refused.value.param == param


def test_a_misspelt_option_is_refused_before_training():
    with pytest.raises(BudgetError, match="did you mean 'budget'"):
        rollout_func(budgte=3)
