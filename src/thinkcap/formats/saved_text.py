"""Text as editors and shells save it."""

from thinkcap.core import RequestError

# These are spelled in ASCII and escape codes, so UTF-8 that holds a terminal's codes could be taken for them.
_ESCAPED = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext")


def detect_encoding(data: bytes) -> str:
    from chardet import EncodingEra, detect

    found = detect(data, encoding_era=EncodingEra.MODERN_WEB, max_bytes=len(data) or 1, exclude_encodings=_ESCAPED)
    return found["encoding"] or "utf-8"


def decode_saved(data: bytes, encoding: str | None = None) -> str:
    """The encoding is detected unless it is given. Newlines become plain."""
    try:
        text = data.decode(encoding or detect_encoding(data))
    except (LookupError, UnicodeError) as error:
        raise RequestError(f"the text cannot be decoded: {error}") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
