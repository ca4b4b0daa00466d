"""What the bare server says of a request's cost, over the calls of a cut."""

import pytest

from support.cases import ENDLESS
from support.faults import slowly
from support.gateway import gateway_before
from support.script import run_on


def test_llama_cpps_timings_are_summed_and_its_cached_count_is_the_first_calls():
    with gateway_before("llamacpp") as running:
        running.upstream.say(ENDLESS)
        reply = running.chat(thinking_budget=5)
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 3
    assert {"prompt_n": 6, "predicted_n": 8, "predicted_per_second": 100}.items() <= reply.timings.items()


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize(("thought", "cached"), [(ENDLESS, 16), (run_on(92) + ".\n" + ENDLESS, None)])
def test_a_cut_takes_two_calls_and_has_a_cached_count_if_the_first_ran_to_its_end(kind, thought, cached):
    with gateway_before(kind, prepare=lambda server: vars(server).update(counts_cached=lambda ids: 16)) as running:
        running.upstream.say(thought)
        running.upstream.interfere = slowly
        details = running.chat(thinking_budget=100).usage.prompt_tokens_details
    assert (len(running.upstream.calls), details and details.cached_tokens) == (2, cached)
