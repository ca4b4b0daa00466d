"""Two forms of reply that any route can give, since they only change its events."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from thinkcap.chat.events import Begin, Content, Emit, Event, Finish, Reasoning, Sampled
from thinkcap.chat.request import Request
from thinkcap.core import Markers
from thinkcap.models.model import Model
from thinkcap.session.open_thought import opening

_WARM_UP_TOKENS = (
    32  # With too few to think in, the template's switch would be turned off, and the prompt would differ.
)


def in_form_asked(model: Model, request: Request, emit: Emit) -> tuple[Request, Emit]:
    """The request to run, and where to send its events."""
    if request.max_tokens == 0:  # It is sent to put the prompt into the server's cache.
        return replace(request, max_tokens=_WARM_UP_TOKENS), partial(_emit_no_output, emit)
    if not (request.thinking.in_content and request.thinking.shown and model.format.markers):
        return request, emit
    thinking = set[int]()

    async def emit_in_content(events: list[Event]) -> None:
        await emit([*_in_content(events, model.format.table.markers, thinking)])

    return request, emit_in_content


async def _emit_no_output(emit: Emit, events: list[Event]) -> None:
    await emit(
        [_emptied(each) if isinstance(each, Finish) else each for each in events if isinstance(each, Begin | Finish)]
    )


def _emptied(finish: Finish) -> Finish:
    report = replace(finish.report, reasoning_tokens=0)
    return replace(finish, reason="length", stop_sequence=None, completion_tokens=0, tokens=[], report=report)


def _in_content(events: list[Event], markers: Markers, thinking: set[int]) -> Iterator[Event]:
    """`thinking` holds the choices whose thought is open."""
    for event in events:
        if isinstance(event, Begin):
            thinking.clear()
        elif isinstance(event, Reasoning):
            yield Content(event.choice, event.text if event.choice in thinking else opening(markers) + event.text)
            thinking.add(event.choice)
            continue
        elif event.choice in thinking and not isinstance(event, Sampled):
            thinking.remove(event.choice)
            if not isinstance(event, Finish) or event.report.closed_by:
                yield Content(event.choice, markers.close)
        yield event
