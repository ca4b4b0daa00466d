"""A check of the options that save tokens, for real weights."""

from thinkcap import Client

from .served import STORY, tokenizer


def check_penalty_and_prefix(source):
    """A bias forces " cat" everywhere, and the penalty cancels it in the thought alone."""
    [cat] = tokenizer().encode(" cat", add_special_tokens=False)
    options = {"hesitation_penalty": 100, "hesitation_words": ["cat"], "answer_prefix": "Answer:", "brevity": True}
    with Client(source) as client:
        sampling = {"temperature": 0, "extra_body": {"logit_bias": {str(cat): 100}}}
        reply = client.chat(STORY, budget=6, max_tokens=24, **sampling, **options)
    assert (reply.report.closed_by, "cat cat" in reply.reasoning) == ("budget", False)
    assert reply.content.startswith("Answer: cat cat cat")
