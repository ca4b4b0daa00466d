import pytest

from thinkcap.formats.saved_text import decode_saved


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["€5", "é", "q,a\n“£3”?,½\n", "naïve – café", '<?xml encoding="koi8-r"?> €5'])
def test_short_text_is_read_as_it_was_saved(text, encoding):
    assert decode_saved(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize("text", ["兔", "π≈3", "да", "🙂", "Â£", ""])
def test_valid_utf_8_is_never_read_as_anything_else(text, caplog):
    assert (decode_saved(text.encode()), caplog.text) == (text, "")
