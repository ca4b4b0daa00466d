"""A vocabulary's token strings, turned back into the bytes that they stand for."""

import re
from collections.abc import Mapping, Sequence

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE shows printable bytes as themselves, and the others as the code points from 256 on.
_UNPRINTABLE = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
_TO_BYTE = {256 + n: byte for n, byte in enumerate(_UNPRINTABLE)}
_BYTE_LEVEL_SPACE = chr(256 + _UNPRINTABLE.index(ord(" ")))
_SENTENCEPIECE_SPACE = "▁"


def to_pieces(tokens: Sequence[str | bytes | None], added: Mapping[str, int]) -> list[bytes]:
    first_characters = [token[:1] for token in tokens if isinstance(token, str)]
    byte_level = first_characters.count(_BYTE_LEVEL_SPACE) > first_characters.count(_SENTENCEPIECE_SPACE)
    decode = _from_byte_level if byte_level else _from_sentencepiece
    pieces = [decode(token) if isinstance(token, str) else token or b"" for token in tokens]
    for text, token in added.items():
        is_space = not byte_level and not text.strip(_SENTENCEPIECE_SPACE)
        if not is_space:
            pieces[token] = text.encode()
    return pieces


def _from_byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()


def _from_sentencepiece(token: str) -> bytes:
    if match := _BYTE_FALLBACK.fullmatch(token):
        return bytes.fromhex(match[1])
    return token.replace(_SENTENCEPIECE_SPACE, " ").encode()
