"""The core, over a toy tokenizer."""

from itertools import accumulate

from thinkcap.core import Machine, Policy, Transcript
from thinkcap.formats.load import format_of

from .script import Script
from .toy import TOOLS, encode, prompt_ids, toy_tokenizer


def toy_machine(layout, budget, **policy):
    return Machine(format_of(toy_tokenizer(layout), frozenset(), None, None).table, Policy(budget, **policy))


def after(text, layout="pre_opened", budget=100, max_tokens=None, prefill="", **policy):
    """A transcript of a response that has got as far as `text`, after a prompt that offers a tool."""
    tokenizer, machine = toy_tokenizer(layout), toy_machine(layout, budget, **policy)
    transcript = Transcript(machine, machine.start(prompt_ids(tokenizer, prefill=prefill, tools=TOOLS), max_tokens))
    for token in encode(tokenizer, text):
        transcript.append(token)
    return transcript


def preview(machine, state, draft):
    """The k + 1 directives for k draft tokens."""
    return [machine.directive(step) for step in accumulate(draft, machine.advance, initial=state)]


def finished(text, layout="pre_opened", **options):
    """The response, if `text` is all that comes."""
    transcript = after(text, layout, **options)
    transcript.finish()
    return _checked(transcript.response())


def steered(wants, budget, layout="pre_opened", after_close="42<|im_end|>", end="</think>", **policy):
    """The text and the response of a scripted model that obeys each directive."""
    transcript, script = after("", layout, budget, **policy), Script(toy_tokenizer(layout), wants, after_close, end)
    while script.goes_on(200):
        directive = transcript.machine.directive(transcript.state)
        script.accept(next(filter(directive.permits, (-script.scores()).argsort(kind="stable").tolist())))
        transcript.append(script.output[-1])
    transcript.finish()
    return script.text, _checked(transcript.response())


def _checked(response):
    assert sum(token.thinking for token in response.tokens) == response.report.reasoning_tokens
    return response
