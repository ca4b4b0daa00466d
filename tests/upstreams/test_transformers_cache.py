import numpy as np

from thinkcap import Client
from thinkcap.core import LEAVE_ALONE
from thinkcap.upstreams.embedded.runner import Sampling, load_runner
from thinkcap.upstreams.embedded.transformers import TransformersRunner

from support.thinker import thinker_folder


def test_a_call_that_goes_on_from_the_last_reads_only_what_is_new():
    runner, read, scores = load_runner(str(thinker_folder())), [], []
    runner._model.float().get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].shape[1]))

    def generate(prompt, resume):
        tokens, sampling = [], Sampling(temperature=0, observe=scores.append, resume=resume)
        runner.generate(prompt, 3, sampling, lambda: LEAVE_ALONE, lambda token, hint: not tokens.append(token))
        return tokens

    prompt, close = runner.encode("Once upon a time there was"), runner.encode("\n</think>")
    branch = prompt + generate(prompt, resume=False)[:1] + close
    for resume in (True, False):
        generate(branch, resume)
        assert runner.cached_tokens == len(branch) - read[-3]
    assert read[::3] == [len(prompt), len(close), len(branch)]
    np.testing.assert_allclose(scores[3], scores[6], atol=0.01)


def test_a_cut_takes_no_second_call_for_a_model_that_could_not_rewind(monkeypatch):
    calls, generate = [], TransformersRunner.generate
    monkeypatch.setattr(TransformersRunner, "generate", lambda *given: calls.append(generate(*given)))
    with Client(thinker_folder()) as client:
        report = client.chat("Why is the sky blue?", budget=60, window=60, max_tokens=120, temperature=0).report
    assert (report.closed_by, report.reasoning_tokens < 60, len(calls)) == ("budget", True, 1)
