"""What the bare server says of a request's cost, over the calls of a cut."""

import asyncio

from support.cases import ENDLESS
from support.gateway import gateway_before
from support.script import run_on


def test_llama_cpps_timings_are_summed_and_its_cached_count_is_the_first_calls():
    with gateway_before("llamacpp") as running:
        running.upstream.say(ENDLESS)
        reply = running.chat(thinking_budget=5)
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 3
    assert {"prompt_n": 6, "predicted_n": 7, "predicted_per_second": 100}.items() <= reply.timings.items()


def test_a_cut_at_a_sentence_end_does_not_lose_vllms_cached_count():
    with gateway_before("vllm", prepare=lambda server: vars(server).update(counts_cached=lambda ids: 16)) as running:
        running.upstream.say(run_on(92) + ".\n" + ENDLESS)
        running.upstream.interfere = _slowly
        reply = running.chat(thinking_budget=100)
    assert (reply.thinkcap["reasoning_tokens"] < 95, reply.usage.prompt_tokens_details.cached_tokens) == (True, 16)


async def _slowly(request, sent):
    """So that the usage does not arrive in one read with the tokens."""
    await asyncio.sleep(0.002)
