import asyncio
import gc
import itertools
import json
import sqlite3
import subprocess
import sys
import threading
import weakref
from contextlib import aclosing, closing
from pathlib import Path

import pydantic
import pytest
from aiohttp import web

from thinkcap import AsyncClient, Client, RequestError, ThinkcapError
from thinkcap.client.checkpoint import Checkpoint

from support.cases import CLOSE, ENDLESS
from support.gateway import eventually, stand_in
from support.script import Script
from support.tool_loop import TOOLS, hermes

QUIET = {"budget": 9, "progress": False}


@pytest.fixture
def asked(server):
    """The server answers with the word between two #, and this lists the words that it was asked."""
    words = []

    def writes(prompt, body):
        word = prompt.split("#")[1]
        if server.tokenizer.decode(body["prompt"]) == prompt:
            words.append(word)
        return Script(server.tokenizer, f" so{CLOSE}{word}<|im_end|>")

    server.writes = writes
    return words


@pytest.fixture(params=["sync", "async"])
def completed(request, client, server):
    """Either client's `as_completed`, which calls `each` with every pair until that returns True."""

    def blocking(rows, each, **keywords):
        any(each(pair) for pair in client.as_completed(rows, **QUIET | keywords))

    async def awaited(rows, each, **keywords):
        async with AsyncClient(server.url) as other, aclosing(other.as_completed(rows, **QUIET | keywords)) as pairs:
            async for pair in pairs:
                if each(pair):
                    return

    return blocking if request.param == "sync" else lambda *given, **more: asyncio.run(awaited(*given, **more))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "replies.jsonl"


@pytest.fixture
def run(client, asked, path):
    """Runs a batch of words on the checkpoint, and returns those that the server was asked."""

    def run(words, **keywords):
        asked.clear()
        replies = client.batch([f"#{word}#" for word in words], checkpoint=path, concurrency=1, **QUIET | keywords)
        assert [reply.content for reply in replies] == [*words]
        return "".join(asked)

    return run


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def on_word(server, word, act):
    async def interfere(request, sent):
        if f"#{word}#" in server.tokenizer.decode((await request.json())["prompt"]):
            return await act()
        return None

    server.interfere = interfere


def test_a_slow_row_holds_up_no_other_and_each_has_its_id_or_position(completed, server, asked):
    got, others_done = [], threading.Event()

    async def wait():
        await asyncio.to_thread(others_done.wait, 60)

    def each(pair):
        got.append((pair[0], pair[1].content))
        if len(got) == 3:
            others_done.set()

    on_word(server, "slow", wait)
    completed(["#slow#", {"id": "b", "prompt": "#x#"}, "#y#", {"id": 0.5, "prompt": "#z#"}], each, concurrency=2)
    assert got == [("b", "x"), (2, "y"), (0.5, "z"), (0, "slow")]


def test_rows_are_read_as_needed_and_replies_are_let_go(completed, server, asked, path):
    numbers, replies = itertools.count(), []

    def each(pair):
        replies.append(weakref.ref(pair[1]))
        if len(replies) == 30:
            gc.collect()
            assert sum(reply() is not None for reply in replies) <= 3
        return len(replies) == 30

    completed((f"#{number}#" for number in numbers), each, concurrency=3, checkpoint=path)
    assert next(numbers) <= 33


def test_leaving_the_loop_cancels_the_rest_and_frees_the_checkpoint(completed, server, asked, path, run):
    on_word(server, "b", lambda: asyncio.sleep(600))
    completed(["#b#", "#a#"], lambda pair: True, checkpoint=path)
    eventually(lambda: not server.generating)
    server.interfere = None
    assert run("ba") == "b"


def test_an_input_that_breaks_loses_no_row_before_it(completed, asked):
    got = []
    with pytest.raises(json.JSONDecodeError):
        completed(map(json.loads, ['"#a#"', '"#b#"', "{", '"#c#"']), got.append)
    assert sorted(reply.content for _, reply in got) == ["a", "b"]


def test_a_generator_may_use_one_dict_again(completed, asked):
    got, row = [], {}
    completed((row.update(id=word, prompt=f"#{word}#") or row for word in "abc"), got.append)
    assert sorted((row_id, reply.content) for row_id, reply in got) == [("a", "a"), ("b", "b"), ("c", "c")]


def test_rows_may_come_from_a_cursor_or_an_async_source(client, server, asked):
    with closing(sqlite3.connect(":memory:")) as database:
        rows = (prompt for [prompt] in database.execute("VALUES ('#a#'), ('#b#')"))
        assert sorted(reply.content for _, reply in client.as_completed(rows, **QUIET)) == ["a", "b"]

    async def source():
        yield "#c#"

    async def ask():
        async with AsyncClient(server.url) as other:
            return [reply.content async for _, reply in other.as_completed(source(), **QUIET)]

    assert asyncio.run(ask()) == ["c"]


def test_a_rows_own_keywords_come_first(client, asked):
    own = [{}, {"budget": 5}, {"budget": None}, {"effort": "minimal"}, {"thinking": False}, {"budgte": None}]
    rows = [{"id": "same", "prompt": "#a#", **each} for each in own]
    *replies, misspelt, unasked = client.batch([*rows, {"question": "Hi"}], **QUIET)
    assert [reply.report.requested_budget for reply in replies] == [9, 5, 9, 256, 0]
    assert "did you mean 'budget'" in str(misspelt)
    assert "prompt is missing from this row, which has only ['question']" in str(unasked)


def test_a_saved_reply_comes_back_whole(completed, server, path):
    server.say(ENDLESS, f"{hermes('weather', city='Tromsø')}<|im_end|>")
    got = []
    for _ in range(2):
        server.calls = []
        completed([{"id": "a", "prompt": "Hi"}], got.append, checkpoint=path, tools=TOOLS, top_logprobs=2)
    (_, first), (row_id, second) = got
    assert (row_id, server.calls, second.tool_calls[0].arguments) == ("a", [], {"city": "Tromsø"})
    assert vars(first) == vars(second)


def test_only_new_and_changed_rows_are_asked(run, client, asked, path):
    assert [run("abc"), run("abc"), run("xcbZ"), run("aab"), run("aaa")] == ["abc", "", "xZ", "a", "a"]
    asked.clear()
    client.batch([{"prompt": "#a#", "seed": 1}, {"prompt": "#b#", "budget": 9}], checkpoint=path, **QUIET)
    assert asked == ["a"]


def test_a_changed_image_is_a_changed_row(client, path, tmp_path, monkeypatch, asked):
    plain = client.chat("#a#")

    async def reply(self, question, prompt):
        asked.append(prompt)
        return plain

    monkeypatch.setattr(AsyncClient, "_reply", reply)
    asked.clear()
    for prompt, pixels in (("same", b"1"), ("same", b"1"), ("same", b"2")):
        (tmp_path / "a.png").write_bytes(b"\x89PNG" + pixels)
        client.batch([{"prompt": prompt, "images": tmp_path / "a.png"}], checkpoint=path, **QUIET)
    assert asked == ["same", "same"]


def test_changed_options_or_another_model_are_refused_and_the_file_is_kept(run, path):
    run("ab")
    before = path.read_bytes()
    for keywords, cause in (({"budget": 8}, "budget 9, not 8"), ({"system": "Be brief."}, "system None, not 'Be")):
        with pytest.raises(RequestError, match=f"was made with {cause}"):
            run("ab", **keywords)
    with stand_in("llamacpp") as moved:
        with Client(moved.url, budget=9) as client:
            assert client.batch(["#a#"], checkpoint=path, progress=False)[0].content == "a"
        moved.card = {"id": "other"}
        with Client(moved.url) as client, pytest.raises(RequestError, match="model 'toy', not 'other'"):
            client.batch(["#a#"], checkpoint=path, **QUIET)
    assert path.read_bytes() == before


def test_options_that_gave_no_reply_may_be_mended(run, client, path):
    assert isinstance(client.batch(["#a#"], checkpoint=path, max_tokens=2, **QUIET)[0], ThinkcapError)
    assert [run("a"), run("a")] == ["a", ""]


def test_a_failed_row_is_asked_again(run, client, server, path):
    async def refuse():
        return web.json_response({"error": "no"}, status=400)

    on_word(server, "b", refuse)
    assert client.batch(["#a#", "#b#", "#c#"], checkpoint=path, **QUIET)[1].status == 400
    server.interfere = None
    assert run("abc") == "b"
    assert sorted((line["id"], line["content"]) for line in lines(path)[1:]) == [(0, "a"), (1, "b"), (2, "c")]


def test_a_saved_answer_is_parsed_again_and_asked_again_if_its_class_now_refuses_it(client, asked, path):
    refused = []

    class Count(pydantic.RootModel[int]):
        def model_post_init(self, context):
            if self.root in refused:
                raise ValueError(refused.pop())

    def counts():
        return [each.parsed.root for each in client.batch(["#1#", "#2#"], checkpoint=path, schema=Count, **QUIET)]

    assert counts() == [1, 2]
    refused.append(2)
    assert (counts(), asked[2:]) == ([1, 2], ["2"])


def test_a_file_that_is_cut_anywhere_loses_only_what_was_cut(run, path):
    run("aé")
    whole = path.read_bytes()
    header, first, second = (at for at, byte in enumerate(whole) if byte == ord("\n"))
    inside_a_character = whole.rindex("é".encode()) + 1
    cuts = {0: "aé", 9: "aé", header: "aé", header + 9: "aé", first: "é", inside_a_character: "é", second: ""}
    for size, again in cuts.items():
        path.write_bytes(whole[:size])
        assert (run("aé"), path.read_bytes()) == (again, whole)


def test_a_damaged_line_costs_only_its_row_and_an_editors_marks_cost_none(run, path, caplog):
    run("abc")
    header, a, b, c = path.read_bytes().splitlines()
    path.write_bytes(b"\r\n".join([b"\xef\xbb\xbf" + header, a, b"", b[:40] + b"\0" * 9, c]))
    assert [run("abc"), run("abc")] == ["b", ""]
    assert "line 4, is damaged" in caplog.text and "line 3" not in caplog.text


@pytest.mark.parametrize(
    ("held", "cause"),
    [
        (b'{"prompt": "the input, by mistake"}', "is some other file"),
        (b"\nnotes\n", "is some other file"),
        (b"\xff\xfe{\0", "is some other file"),
        (b'{"type": "thinkcap-batch", "version": 2}\n', "format 2, which needs a newer thinkcap"),
    ],
)
def test_another_file_is_refused_and_left_as_it_is(run, path, held, cause):
    path.parent.mkdir()
    path.write_bytes(held)
    with pytest.raises(RequestError, match=cause):
        run("a")
    assert path.read_bytes() == held


def test_a_file_of_version_1_still_opens(run, path):
    path.parent.mkdir()
    path.write_bytes(Path(__file__).with_name("checkpoint_v1.jsonl").read_bytes())
    assert run("aéab") == "b"


def test_a_second_batch_on_one_file_is_refused_under_any_name(run, path, tmp_path, monkeypatch):
    monkeypatch.setattr("thinkcap.client.checkpoint._LOCK_SECONDS", 0)
    run("a")
    (tmp_path / "link").symlink_to(path)
    with closing(Checkpoint(tmp_path / "link", lines(path)[0]["setup"])), pytest.raises(RequestError, match="in use"):
        run("ab")
    assert run("ab") == "b"


def test_a_full_disk_stops_the_batch(completed, asked, path, monkeypatch):
    append = Checkpoint._append

    def fail(self, line):
        if b"content" in line:
            raise OSError(28, "No space left on device")
        append(self, line)

    monkeypatch.setattr(Checkpoint, "_append", fail)
    with pytest.raises(RequestError, match="cannot be written: No space left"):
        completed(["#a#"] * 50, print, checkpoint=path, concurrency=2)
    assert len(asked) <= 3


def test_a_batch_that_is_killed_twice_ends_with_each_row_once():
    script = Path(__file__).parents[2] / "benchmarks" / "killed_batch.py"
    done = subprocess.run([sys.executable, script, "--rows", "150"], capture_output=True, text=True, timeout=600)
    assert "Each of 150 rows is in the output once" in done.stdout, done.stderr
