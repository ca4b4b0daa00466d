"""Tokenises a long text a slice at a time, since a tokenizer takes hundreds of bytes of memory for each character."""

from collections.abc import Callable

from thinkcap.formats.prompt_limit import check_progress

_SLICE = 1 << 16  # Both sizes are in characters.
_OVERLAP = 1 << 12  # This is far more than a cut has an effect on.
_LONGEST_TOKEN = 256


def encode_in_slices(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """The ids of `encode(text)`, except that thousands of blanks in a row may be divided into tokens otherwise.

    A cut changes the tokens near it. So each slice begins inside the one before, and they are joined in the middle of
    that overlap, where both agree. In a run such as "aaaa" they agree only if the overlap begins in step with the run's
    tokens, so it grows until it does.
    """
    ids, extra = encode(text[:_SLICE]), 0
    for cut in range(_SLICE, len(text), _SLICE):
        for _ in range(_LONGEST_TOKEN):
            start = cut - _OVERLAP - extra
            overlap = encode(text[start:cut])
            middle = len(overlap) // 2
            settled = len(ids) - len(overlap) + middle
            check_progress(tokens=settled)
            if ids[settled:] == overlap[middle:]:
                break
            extra = (extra + 1) % _LONGEST_TOKEN
        longer = encode(text[start : cut + _SLICE])
        if ids[settled:] == overlap[middle:] and longer[:middle] == overlap[:middle]:
            ids[settled:] = longer[middle:]
        else:  # They never agree, so they are joined at the cut, without a second BOS.
            ids += encode(text[cut : cut + _SLICE])[len(encode("")) :]
    return ids
