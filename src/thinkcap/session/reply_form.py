"""Two forms of reply that any route can give, since they only change its events."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.events import Begin, Content, Emit, Event, Finish, Reasoning, Sampled
from thinkcap.chat.request import Json, Request
from thinkcap.core import Markers
from thinkcap.models.model import Model

_WARM_UP_TOKENS = 32


def as_warm_up(request: Request, defaults: BudgetDefaults, emit: Emit) -> tuple[Request, BudgetDefaults, Emit]:
    """A request for no tokens is sent to put its prompt into the server's cache.

    With no room to think, the template's switch would be turned off and the prompt would differ. So it gets a few
    tokens, and none of them is reserved for an answer.
    """
    thinking = replace(request.thinking, options=_without_reserve(request.thinking.options))
    defaults = replace(defaults, options=_without_reserve(defaults.options))
    return replace(request, thinking=thinking, max_tokens=_WARM_UP_TOKENS), defaults, partial(_emit_no_output, emit)


def _without_reserve(options: Mapping[str, Any]) -> Json:
    return {name: value for name, value in options.items() if name != "answer_tokens"}


def in_form_asked(model: Model, request: Request, emit: Emit) -> Emit:
    """Where to send the request's events."""
    if not (request.thinking.in_content and request.thinking.shown and model.format.markers):
        return emit
    thinking = set[int]()

    async def emit_in_content(events: list[Event]) -> None:
        await emit([*_in_content(events, model.format.table.markers, thinking)])

    return emit_in_content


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
            yield Content(event.choice, event.text if event.choice in thinking else markers.opening + event.text)
            thinking.add(event.choice)
            continue
        elif event.choice in thinking and not isinstance(event, Sampled):
            thinking.remove(event.choice)
            if not isinstance(event, Finish) or event.report.closed_by:
                yield Content(event.choice, markers.close)
        yield event
