"""What a chat template drops or refuses in a history, found by trying it."""

from thinkcap.chat.history import TemplateLimits
from thinkcap.formats.template import ANSWER, CALL_ID, FOLLOW_UP, QUESTION, RESULT, THOUGHT, Message, Template
from thinkcap.tools.format import FunctionCall
from thinkcap.tools.samples import NAME, OTHER_NAME, Samples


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
    begun = answer(reasoning_content="")
    result = {"role": "tool", "tool_call_id": CALL_ID, "content": RESULT}
    return TemplateLimits(
        later_system=all(RESULT in template.attempt(chat, True) for chat in late_rules),
        repeated_user=shows(FOLLOW_UP, follow_up),
        needs_user=not template.attempt([begun], False),
        user_first=not template.attempt([begun, question], True)
        and not template.attempt([rule, begun, question], True),
        lone_system=RESULT in template.attempt([rule], True),
        results=bool(template.after_tool_result()) or shows(RESULT, begun, result),
        lone_results=shows(RESULT, result),
        needs_thought=not shows(ANSWER, answer()) and shows(ANSWER, answer(reasoning_content="")),
        reads_thinking=shows(THOUGHT, answer(thinking=THOUGHT))
        and not shows(THOUGHT, answer(reasoning_content=THOUGHT, reasoning=THOUGHT)),
        parallel_calls=not renders_calls or OTHER_NAME in samples.rendered(calls),
        text_beside_call=not renders_calls or bool(samples.rendered(calls[:1], ANSWER)),
        call_tags=samples.taught_tags,
    )
