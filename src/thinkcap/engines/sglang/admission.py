"""The HTTP process's half: find a request's budget, refuse what cannot be enforced, and tell the scheduler."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import msgspec

from thinkcap.core import BudgetError, Machine
from thinkcap.engines._shared.plugin import BUDGET, FIELDS, TOOLS, Settings, fits, is_explicit, refuse_near_miss

NAME = "thinkcap"  # It stands where a pickled processor would.
TICKET = "__thinkcap__"  # In `custom_params`: the request's policy and its `max_tokens`.

# Where clients put a budget by mistake, and SGLang would drop it without a word.
_NESTS = ("extra_body", "custom_params", "sampling_params", "chat_template_kwargs")
_DEEPEST = 3
_SHALLOW = msgspec.json.Decoder(dict[str, msgspec.Raw])  # It passes over the prompt without building it.


def gather_fields(request: Any, body: bytes) -> None:
    """Put our fields from anywhere in the HTTP body into the `custom_params` of a `GenerateReqInput`."""
    pickles = request.custom_logit_processor
    if any(pickles) if isinstance(pickles, list) else pickles:
        raise BudgetError(f"this server loads no pickled processors; drop custom_logit_processor and send {BUDGET}")
    top = _object(body)
    found: dict[str, Any] = {}
    for name, value in _fields_in(top, _DEEPEST):
        if found.setdefault(name, value) != value:
            raise BudgetError(f"{name} is given twice, as {found[name]!r} and {value!r}; give it once")
    if (tools := _value(top, "tools")) is not None:
        found.setdefault(TOOLS, bool(tools) and _value(top, "tool_choice") != "none")
    if found:
        given = request.sampling_params
        request.sampling_params = (
            [_add(each, found) for each in given] if isinstance(given, list) else _add(given, found)
        )


def admit(request: Any, settings: Settings, machine: Machine, context_tokens: int) -> None:
    """Engage the processor on a `TokenizedGenerateReqInput`, if it is to have a budget."""
    params = request.sampling_params
    fields = params.custom_params or {}
    policy = settings.policy(fields)
    if policy is None or params.max_new_tokens == 0:
        return
    machine = Machine(machine.table, policy)
    context_left = context_tokens - len(request.input_ids or ())
    max_tokens = min(params.max_new_tokens or context_left, context_left)
    if is_explicit(fields):
        machine.check(max_tokens)
    elif not fits(machine, max_tokens):
        return
    if (params.beam_width or 1) > 1:
        raise BudgetError("SGLang's beam search calls no processor, so it cannot keep a budget; drop beam_width")
    if request.return_sampling_mask:
        raise BudgetError("SGLang cannot replay a sampling mask under a budget; drop return_sampling_mask")

    # SGLang's strict thinking reads `thinking_budget` too, and would cut the thought its own way.
    others = {name: value for name, value in fields.items() if name not in FIELDS}
    params.custom_params = {**others, TICKET: {**asdict(policy), "max_tokens": max_tokens}}
    request.custom_logit_processor = NAME


def _fields_in(members: Mapping[str, msgspec.Raw], depth: int) -> Iterator[tuple[str, Any]]:
    for key, raw in members.items():
        name = key.strip()
        if name in FIELDS:
            if (value := _value(members, key)) is not None:
                yield name, value
        elif name not in _NESTS:
            if bytes(memoryview(raw)[:4]) != b"null":
                refuse_near_miss(key)
        elif depth:
            yield from _fields_in(_object(raw), depth - 1)


def _object(json: bytes | msgspec.Raw) -> dict[str, msgspec.Raw]:
    try:
        return _SHALLOW.decode(json)
    except msgspec.DecodeError:  # It is no object, and SGLang judges that.
        return {}


def _value(members: Mapping[str, msgspec.Raw], key: str) -> Any:
    return msgspec.json.decode(members[key]) if key in members else None


def _add(sampling_params: dict[str, Any] | None, found: dict[str, Any]) -> dict[str, Any]:
    sampling_params = _without(sampling_params or {}, found)
    custom = sampling_params.get("custom_params") or {}
    if not isinstance(custom, dict):
        raise BudgetError(f"custom_params must be an object, such as {{{BUDGET!r}: 200}}; got {custom!r}")
    # Each prompt of a batch may have `sampling_params` of its own, and those come first.
    own = {name: value for name in found if (value := custom.get(name)) is not None}
    return {**sampling_params, "custom_params": {**_without(custom, found), **found, **own}}


def _without(members: dict[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if key.strip() not in names}
