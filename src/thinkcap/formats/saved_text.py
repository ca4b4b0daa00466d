"""Text as editors and shells save it."""

from bs4.dammit import UnicodeDammit


def decode_saved(data: bytes) -> str:
    """By its byte order mark, or else as strict UTF-8, or else as Windows-1252. Newlines become plain."""
    text = data and UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    return str(text or "").replace("\r\n", "\n").replace("\r", "\n")
