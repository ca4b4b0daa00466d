"""The gateway in front of an older vLLM with n-gram speculation, under which it refuses logit_bias."""

import json

import pytest

from support.live_gateway import GREEDY, OPENING, Cutting, metric
from support.served import STORY, tokenizer
from support.servers import MODEL_NAME, fetch, vllm_server

COUNTED = "1, 2, 3, 4, 5, 6, 7, 8,"
SPECULATION = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 1}


@pytest.fixture(scope="module")
def url():
    with vllm_server("--speculative-config", json.dumps(SPECULATION), engine="older_vllm") as url:
        yield url


class TestSteering(Cutting):
    def test_the_cut_is_exact_when_drafts_are_accepted(self, url, running):
        prompt, accepted = (
            OPENING.format(f"Repeat: {COUNTED} 9, 10, 11, 12, 13, 14") + COUNTED,
            "vllm:spec_decode_num_accepted_tokens_total",
        )
        before, budget = metric(url, accepted), len(tokenizer().encode(prompt.rpartition("<think>\n")[2])) + 10
        fields = {"thinking_budget": budget, "max_tokens": 60, "stop": ",", **GREEDY}
        reply = running.client.completions.create(model=MODEL_NAME, prompt=prompt, extra_body=fields)
        assert (reply.thinkcap["reasoning_tokens"], metric(url, accepted) > before) == (budget, True)

    def test_a_model_that_breaks_a_rule_is_served_without_the_ban(self, url, running):
        """Only the EOS is allowed, so it comes before any answer, which the next call would ban."""
        eos, body = tokenizer().eos_token_id, {"model": MODEL_NAME, "prompt": "Hi", "max_tokens": 1}
        assert fetch(f"{url}/v1/completions", body | {"logit_bias": {eos: -100}})[0] == 400
        reply = running.chat(STORY, thinking_budget=4, max_tokens=20, allowed_token_ids=[eos], **GREEDY)
        assert (reply.thinkcap["closed_by"], reply.choices[0].finish_reason) == ("eos", "length")  # It has no answer.
