"""Tables from marker ids alone, and tables that travel: the engine pickles each request's processor to its workers."""

import pickle
import zlib
from functools import lru_cache
from numbers import Integral
from typing import Any

from thinkcap.core import LEAVE_ALONE, FormatError, Markers, Table, Vocabulary

_WIDEST_VOCABULARY = 1 << 21


def marker_ids(name: str, given: Any) -> tuple[int, ...]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, list | tuple) or not ids:
        raise FormatError(f"{name} must be a list of token ids that is not empty; got {given!r}")
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < _WIDEST_VOCABULARY:
            raise FormatError(f"{name} holds {token!r}, which is outside any vocabulary; give the marker's token ids")
    return tuple(map(int, ids))


@lru_cache(maxsize=8)
def opaque_table(start_ids: tuple[int, ...], end_ids: tuple[int, ...]) -> Table:
    """The markers' tokens get names of their own, and no other token has any text."""
    names = {token: f"<{token}>" for token in (*start_ids, *end_ids)}
    pieces = [names.get(token, "").encode() for token in range(max(names) + 1)]
    vocabulary = Vocabulary(pieces, {name: token for token, name in names.items()}, special=names)
    start, end = ("".join(names[token] for token in ids) for ids in (start_ids, end_ids))
    return Table(Markers(start, end, close=end, ids_only=True), vocabulary, ())


@lru_cache(maxsize=8)
def pack(table: Table) -> bytes:
    return zlib.compress(pickle.dumps(table))


@lru_cache(maxsize=8)
def unpack(packed: bytes) -> Table:
    """Given only part of a pickle that the engine is already loading. A model's requests share the result."""
    table: Table = pickle.loads(zlib.decompress(packed))
    table.directives[0] = LEAVE_ALONE  # It is recognised by identity.
    return table
