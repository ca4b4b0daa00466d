"""Models to ask for trial answers: a scripted one behind a stand-in, and checks for real weights."""

from thinkcap import Client

from .cases import ANSWER, CLOSE
from .script import Script, run_on

TRIAL_TEXT = "to count them"
TRIALS = {"trial_threshold": 0.7, "trial_every": 8, "trial_text": TRIAL_TEXT}  # A stand-in's tokens have 0.78.
_WORDS = run_on(60).split()
SENTENCES = [" " + " ".join(_WORDS[at : at + 9]) + ".\n" for at in range(0, 54, 9)]
THOUGHT = "".join(SENTENCES) + " so"

# Long enough that reading it again would stop the trials.
_COUNTING = "Go on with this list, line by line.\n" + "".join(f"Cat {n} sleeps.\n" for n in range(20))


def sure_after(upstream, sentences):
    """A script that thinks `THOUGHT`, and gives a trial answer once it has written that many sentences."""

    def writes(prompt, body):
        sent = body["prompt"] if isinstance(body["prompt"], str) else upstream.tokenizer.decode(body["prompt"])
        written = sent[len(prompt) :]
        if written.endswith(TRIAL_TEXT):
            return Script(upstream.tokenizer, written + (" 42" if written.count(".") >= sentences else "") + CLOSE)
        answer = ANSWER if written.count(".") >= sentences else "0<|im_end|>"
        return Script(upstream.tokenizer, THOUGHT + CLOSE + ANSWER, answer)

    return writes


def ask_real_weights(client, **options):
    start = {"role": "assistant", "content": "<think>\nCat 20 sleeps.\nCat 21 sleeps.\n"}
    messages = [{"role": "user", "content": _COUNTING}, start]
    return client.chat(messages, **{"budget": 40, "max_tokens": 48, "answer_tokens": 2, "temperature": 0, **options})


def check_trials_leave_no_trace(source, caplog, **sampling):
    """Trials that are never sure change no token, and the upstream's cache serves them all."""
    with Client(source) as client:
        plain = ask_real_weights(client)
        tried = ask_real_weights(client, trial_threshold=1, trial_every=7, trial_text="So", **sampling)
    assert [token.id for token in tried.tokens] == [token.id for token in plain.tokens]
    assert (tried.report.trials >= 2, caplog.messages) == (True, [])
