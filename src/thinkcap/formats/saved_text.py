"""Text as editors and shells save it."""

from charset_normalizer import from_bytes


def decode_saved(data: bytes) -> str:
    """Without a byte order mark, and with plain newlines."""
    match = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if match is None:
        raise ValueError("it is not text; save it as UTF-8")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")
