from base64 import b64encode

import pytest

from thinkcap import RequestError
from thinkcap.client.keywords import Question

PNG, JPEG = b"\x89PNG\r\n\x1a\n" + bytes(range(40)), b"\xff\xd8\xff\xe0\0\x10JFIF"
WEBP = b"RIFF\n\0\0\0WEBPVP8 "


def part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def inline(kind, data):
    return part(f"data:image/{kind};base64,{b64encode(data).decode()}")


def messages(prompt, images):
    return Question({"images": images}).request(prompt).messages


def test_paths_bytes_and_urls_become_parts_and_the_bytes_decide_the_type(tmp_path):
    (path := tmp_path / "misnamed.jpg").write_bytes(PNG)
    urls = ["data:image/avif;base64,AAAA", "https://example.invalid/cat.png"]
    [message] = messages("What?", [path, str(path), JPEG, WEBP, *urls])
    read = [inline("png", PNG), inline("png", PNG), inline("jpeg", JPEG), inline("webp", WEBP)]
    assert message["content"] == [*read, *map(part, urls), {"type": "text", "text": "What?"}]
    assert messages("What?", str(path)) == messages("What?", PNG) == messages("What?", [PNG])
    assert messages("What?", []) == [{"role": "user", "content": "What?"}]


def test_they_join_the_users_last_message_and_leave_the_callers_list_alone():
    own = [inline("jpeg", JPEG)]
    prompt = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user", "assistant")]
    prompt[2]["content"] = own
    assert [each["content"] for each in messages(prompt, PNG)] == ["Hi", "Hi", [inline("png", PNG), *own], "Hi"]
    assert prompt[2]["content"] == [inline("jpeg", JPEG)]
    with pytest.raises(RequestError, match="need a message from the user"):
        messages([{"role": "system", "content": "Hi"}], PNG)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("no/such.png", "'no/such.png': No such file"),
        (".", "Is a directory"),
        (__file__, "must be one of png"),
        (b"", "convert the bytes given"),
        (7, "got int"),
    ],
)
def test_what_is_no_image_is_refused(image, cause):
    with pytest.raises(RequestError, match=cause):
        messages("What?", [image])
