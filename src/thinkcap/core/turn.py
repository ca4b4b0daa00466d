"""What the rule reads from a prompt: where the model's current turn begins, and whether tools are offered."""

import re
from collections.abc import Sequence

from thinkcap.core.alphabet import WHITESPACE, Alphabet
from thinkcap.core.markers import Markers
from thinkcap.core.patterns import Patterns
from thinkcap.core.vocabulary import Vocabulary

_FIRST_LOOK = 16


def offers_tools(vocabulary: Vocabulary, markers: Markers, prompt_ids: Sequence[int]) -> bool | None:
    """Whether the template has listed tools, or the system prompt shows how to call one. None with no template."""
    if markers.tools_heading is None:
        return None
    prompt = b"".join(map(vocabulary.piece, prompt_ids))
    if markers.tools_heading and markers.tools_heading.encode() in prompt:
        return True
    system = prompt.partition(markers.user_header.encode())[0] if markers.user_header else prompt
    return any(opener.encode() in system for opener in markers.tool_openers)


def current_turn(alphabet: Alphabet, patterns: Patterns, prompt_ids: Sequence[int]) -> list[int]:
    """The tokens of the turn. Reading backwards keeps the cost off the length of the history."""
    reach = _FIRST_LOOK
    while True:
        tokens = [int(token) for token in prompt_ids[-reach:]]
        spellings = [alphabet.spell_token(token) for token in tokens]
        text = "".join(spellings)
        at = _turn_start(patterns, text, is_whole=len(tokens) < reach)
        if at is not None:
            break
        reach *= 8
    first, offset = len(tokens), len(text)
    while first and offset - len(spellings[first - 1]) >= at:
        first, offset = first - 1, offset - len(spellings[first - 1])
    # A header in plain text can end inside a token.
    return alphabet.encode(text[at:offset]) + tokens[first:]


def _turn_start(patterns: Patterns, text: str, is_whole: bool) -> int | None:
    """An index into `text`, or None if the answer lies further back."""
    if patterns.ids_only:
        _, end, rest = text.rpartition(patterns.end)
        if patterns.start in rest:
            return text.rindex(patterns.start)
        return len(text) - len(rest) if end or is_whole else None
    if not patterns.headers:
        return _raw_turn_start(patterns, text)
    any_header = "|".join(map(re.escape, filter(None, (*patterns.headers, patterns.user_header))))
    headers = list(re.finditer(any_header, text))
    if not headers:
        return _raw_turn_start(patterns, text) if is_whole else None
    header = headers.pop()
    if header[0] not in patterns.headers:
        return _raw_turn_start(patterns, text)
    # In channel formats the close repeats the header, and the turn began before the block.
    while header[0] == patterns.new_message:
        if not headers:
            return header.end() if is_whole else None
        if not _is_one_block(patterns, text[headers[-1].end() : header.start()]):
            break
        header = headers.pop()
    return header.end()


def _raw_turn_start(patterns: Patterns, text: str) -> int:
    """Without a header, only a marker at the very end is taken for the model's."""
    bare = text.rstrip(WHITESPACE)
    marker = next(filter(bare.endswith, (patterns.start, patterns.end)), None)
    return len(bare) - len(marker) if marker else len(text)


def _is_one_block(patterns: Patterns, text: str) -> bool:
    block, end, rest = text.strip(WHITESPACE).partition(patterns.end)
    return block.startswith(patterns.start) and bool(end) and not rest
