"""The response that docs/design.md traces is real output."""

from pathlib import Path

from thinkcap.core import Transcript

from support.machines import toy_machine
from support.toy import encode, prompt_ids, toy_tokenizer

RESPONSE = "<think>\nwe count each leg\n</think>\n\n42<|im_end|>"


def trace():
    tokenizer, machine = toy_tokenizer("tags"), toy_machine("tags", 4, tools=False)
    transcript = Transcript(machine, machine.start(prompt_ids(tokenizer)))

    def quoted(text):
        return f"`{text!r}`".replace("|", "\\|") if text else ""

    def describe(directive):
        if directive.force is not None:
            return "force"
        names = (name_of(token) for token in reversed(directive.ban))
        return "ban " + ", ".join(dict.fromkeys(names))

    def name_of(token):
        text = tokenizer.decode(token)
        return "EOS" if token in machine.eos_token_ids else "loose bytes" if "\ufffd" in text else quoted(text)

    for token in encode(tokenizer, RESPONSE):
        state = transcript.state
        directive, delta = machine.directive(state), transcript.append(token)
        assert directive.permits(token)
        before = machine.phase(state).name, str(machine.tokens_left(state)), describe(directive)
        yield "| " + " | ".join((*before, quoted(tokenizer.decode(token)), *map(quoted, delta))) + " |"


def test_the_traced_response_is_real_output():
    assert "\n".join(trace()) in Path(__file__).parents[2].joinpath("docs", "design.md").read_text()
