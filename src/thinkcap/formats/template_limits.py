"""What a chat template drops or refuses in a history, found by trying it."""

from dataclasses import dataclass

from thinkcap.formats.calls.format import FunctionCall
from thinkcap.formats.calls.samples import NAME, OTHER_NAME, Samples
from thinkcap.formats.template import ANSWER, FOLLOW_UP, QUESTION, RESULT, THOUGHT, Message, Template


@dataclass(frozen=True)
class TemplateLimits:
    """The defaults are those of a template that takes anything."""

    later_system: bool = True  # It renders a system message that is not the first message.
    repeated_user: bool = True
    needs_thought: bool = False  # It refuses an assistant's turn with no reasoning field.
    reads_thinking: bool = False  # It looks for a thought only under the name `thinking`.
    parallel_calls: bool = True
    text_beside_call: bool = True  # A call's turn may have both a thought and text.
    call_tags: tuple[str, str] | None = None  # It renders no calls, so they go into the text between these.


def find_template_limits(template: Template, samples: Samples) -> TemplateLimits:
    def shows(sentinel: str, *turns: Message) -> bool:
        return sentinel in template.probe([*turns], turns[-1]["role"] != "assistant")

    def answer(**fields: str) -> Message:
        return {"role": "assistant", "content": ANSWER, **fields}

    follow_up, calls = {"role": "user", "content": FOLLOW_UP}, [FunctionCall(NAME, {}), FunctionCall(OTHER_NAME, {})]
    renders_calls = bool(samples.rendered(calls[:1]))
    question, rule = {"role": "user", "content": QUESTION}, {"role": "system", "content": RESULT}
    late_rules: list[list[Message]] = [
        [{"role": "system", "content": ANSWER}, rule, question],
        [question, answer(reasoning_content=""), rule, follow_up],
    ]
    return TemplateLimits(
        later_system=all(RESULT in template.attempt(chat, True) for chat in late_rules),
        repeated_user=shows(FOLLOW_UP, follow_up),
        needs_thought=not shows(ANSWER, answer()) and shows(ANSWER, answer(reasoning_content="")),
        reads_thinking=shows(THOUGHT, answer(thinking=THOUGHT))
        and not shows(THOUGHT, answer(reasoning_content=THOUGHT, reasoning=THOUGHT)),
        parallel_calls=not renders_calls or OTHER_NAME in samples.rendered(calls),
        text_beside_call=not renders_calls or bool(samples.rendered(calls[:1], ANSWER)),
        call_tags=samples.taught_tags,
    )
