"""Trial answers before a real llama-server."""

from thinkcap import Client

from support.live_gateway import metric
from support.servers import llama_server
from support.trials import ask_real_weights


def test_a_trial_does_not_read_the_prompt_again_and_a_sure_one_closes(caplog):
    with llama_server() as url, Client(url) as client:
        client.chat("Hi", max_tokens=1)  # Reading the vocabulary counts as a prompt too.
        before = metric(url, "llamacpp:prompt_tokens_total")
        reply = ask_real_weights(client, trial_threshold=1, trial_every=7, trial_text="So")
        read = metric(url, "llamacpp:prompt_tokens_total") - before
        sure = ask_real_weights(client, trial_threshold=0.001, trial_every=7, trial_text="Cat 30")
    assert (sure.report.closed_by, sure.report.trials, "Cat 30" in sure.reasoning) == ("trial", 1, False)
    assert (reply.report.trials >= 2, caplog.messages) == (True, [])
    assert reply.prompt_tokens / 2 < read <= reply.prompt_tokens + 8 * reply.report.trials < 2 * reply.prompt_tokens
