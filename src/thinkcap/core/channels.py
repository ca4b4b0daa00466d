"""Reads a message's header in a channel format such as gpt-oss's.

    header  = field* message-token
    field   = channel-token name | recipient | content type

The fields come in any order, and a later channel replaces an earlier one. A recipient other than the model or the
user makes the message a tool call. Otherwise the channel decides: one is the thought's, and any other is the answer's.
"""

from thinkcap.core.alphabet import WHITESPACE, TokenClass, begins_with_word, is_blank
from thinkcap.core.parse_state import Header, Kind, ParseState, Phase, Reading, Span
from thinkcap.core.patterns import Channels

HAS_WORD = (Header.IN_WORD, Header.AFTER_WORD)


def begin_header(state: ParseState) -> ParseState:
    return state.enter(Phase.BEFORE)._replace(header=Header.FIELDS)


def read_header(channels: Channels, state: ParseState, token: TokenClass) -> Reading:
    text, state = state.partial + token.text, state._replace(partial="")
    has_word = state.header in HAS_WORD
    if (bare := text.lstrip(WHITESPACE)) != text:
        blank = Span(Kind.UNDECIDED if has_word else Kind.HEADER, text.removesuffix(bare))
        header = Header.AFTER_WORD if has_word else Header.CHANNEL if state.header is Header.CHANNEL else Header.FIELDS
        return Reading(state._replace(header=header), (blank,), bare)

    if text.startswith(channels.message):
        after = state.open_block() if state.thought_channel else state.enter(Phase.AFTER)
        return Reading(after, (Span(Kind.HEADER_END, decides=True),), text.removeprefix(channels.message))
    fields = _known_fields(channels, state)
    for field, after in fields.items():
        if text.startswith(field):
            return Reading(after, (Span(Kind.HEADER, field),), text.removeprefix(field))
    is_addressed = bool(channels.recipient) and text.startswith(channels.recipient)
    if any(field.startswith(text) for field in fields):
        return Reading(state._replace(header=Header.FIELDS if is_addressed else state.header, partial=text))
    if is_addressed or (state.header is Header.AFTER_ROLE and begins_with_word(text)):
        return Reading(state.begin_call(), (Span(Kind.CALL, text, decides=True),))

    # Another of the format's tokens, such as the one before a content type.
    if not token.visible and not is_blank(token.text):
        return Reading(state._replace(header=Header.IN_NAME), (Span(Kind.HEADER, text),))
    if begins_with_word(text) and state.header in (Header.CHANNEL, Header.IN_NAME):
        return Reading(state._replace(header=Header.IN_NAME), (Span(Kind.HEADER, text),))
    if not has_word or (begins_with_word(text) and state.header is Header.IN_WORD):
        return Reading(state._replace(header=Header.IN_WORD), (Span(Kind.UNDECIDED, text),))
    # No header holds a second loose word or sign, so the model has left out the message token.
    if state.thought_channel:
        return Reading(state.enter(Phase.THINKING), (Span(Kind.THOUGHT, decides=True),), text)
    return Reading(state.enter(Phase.ANSWER), (Span(Kind.ANSWER, decides=True),), text)


def flush_header(state: ParseState) -> Span:
    """The response ends inside a header, so its loose word was the whole message."""
    is_word = state.header in (Header.FIELDS, *HAS_WORD)
    return Span(Kind.THOUGHT if state.thought_channel else Kind.ANSWER, state.partial if is_word else "", decides=True)


def _known_fields(channels: Channels, state: ParseState) -> dict[str, ParseState]:
    """Each text with a meaning here, and the state after it."""
    plain = begin_header(state)
    fields = {channels.channel: plain._replace(header=Header.CHANNEL)}
    fields |= dict.fromkeys(channels.role_addresses, state._replace(header=Header.AFTER_ROLE))
    if state.header is Header.CHANNEL:
        fields |= dict.fromkeys(channels.thought, plain._replace(thought_channel=True)) | {channels.answer: plain}
    return fields
