"""Text as editors and shells save it."""

from thinkcap.core import RequestError

# These are spelled in ASCII and escape codes, so UTF-8 that holds a terminal's codes could be taken for them.
_ESCAPED = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext")
_WESTERN = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")


def detect_encoding(data: bytes, among: tuple[str, ...] | None = None) -> str:
    from chardet import EncodingEra, detect

    era, size = EncodingEra.MODERN_WEB, len(data) or 1
    found = detect(data, encoding_era=era, max_bytes=size, include_encodings=among, exclude_encodings=_ESCAPED)
    return found["encoding"] or "utf-8"


def decode_saved(data: bytes, encoding: str | None = None) -> str:
    """Unless the encoding is given, it is a UTF or Windows-1252, since short text fits many. Newlines become plain."""
    try:
        text = data.decode(encoding or detect_encoding(data, _WESTERN))
    except (LookupError, UnicodeError) as error:
        raise RequestError(f"the text cannot be decoded: {error}") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
