"""A thought that a client hands back unfinished, for the model to go on with.

Templates close or drop the thought of a last message, so the prompt is rendered without that message, and the thought
is written after it. It then counts against the budget like any other prefill.
"""

from collections.abc import Sequence
from dataclasses import replace

from thinkcap.chat.form import CONTINUE
from thinkcap.chat.request import Request
from thinkcap.session.plan import Plan


def open_thought(request: Request) -> str:
    """The last message's thought, if that is all it holds and no new turn is asked for. The history is fitted."""
    last = request.messages[-1] if len(request.messages) > 1 else {}
    if last.get("role") != "assistant" or last["content"] or last.get("tool_calls"):
        return ""
    fields = request.prompt_fields
    continues = fields.get("continue_final_message", not fields.get("add_generation_prompt"))
    return str(last.get("reasoning_content", "")) if continues else ""


def before_thought(plan: Plan) -> Request:
    """The request without it. Thinking is on even under a budget of 0, or the template would close the block first."""
    request, options = plan.request, plan.request.template_options
    if template := plan.model.format.template:
        off = (template.switch.off or {}).items()
        options = {**template.switch.on, **{name: value for name, value in options.items() if (name, value) not in off}}
    fields = {name: value for name, value in request.prompt_fields.items() if name not in CONTINUE}
    return replace(request, messages=request.messages[:-1], template_options=options, prompt_fields=fields)


def thought_text(plan: Plan, prompt_ids: Sequence[int]) -> str:
    """What to write after that prompt."""
    machine, thought = plan.machine, open_thought(plan.request)
    return thought if machine.in_block(machine.start(prompt_ids)) else machine.markers.opening + thought
