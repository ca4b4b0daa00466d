"""The core, over a toy tokenizer."""

from thinkcap.core import Machine, Policy, Transcript
from thinkcap.formats.load import format_of

from .toy import encode, prompt_ids, toy_tokenizer


def toy_machine(layout, budget, **policy):
    return Machine(format_of(toy_tokenizer(layout), frozenset(), None, None).table, Policy(budget, **policy))


def after(text, layout="pre_opened", budget=100, max_tokens=None, prefill="", **policy):
    """A transcript of a response that has got as far as `text`."""
    tokenizer, machine = toy_tokenizer(layout), toy_machine(layout, budget, **policy)
    transcript = Transcript(machine, machine.start(prompt_ids(tokenizer, prefill=prefill), max_tokens))
    for token in encode(tokenizer, text):
        transcript.append(token)
    return transcript
