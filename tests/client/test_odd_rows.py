"""Rows and keywords that are easy to give by mistake, and sources that make a batch wait."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from thinkcap import AsyncClient, RequestError, ThinkcapError

QUIET = {"budget": 3, "progress": False}


@pytest.mark.parametrize("kind", [str, Path])
def test_an_id_that_is_not_unicode_is_saved_and_found(client, server, tmp_path, kind):
    rows = [{"id": kind("caf\udce9.txt"), "prompt": "Why?"}]
    first = client.batch(rows, checkpoint=tmp_path / "saved.jsonl", **QUIET)
    server.calls = []
    assert client.batch(rows, checkpoint=tmp_path / "saved.jsonl", **QUIET) == first
    assert (first[0].report.reasoning_tokens, server.calls) == (3, [])


@pytest.mark.parametrize("rows", [{"a": "Why?"}, SimpleNamespace(columns=["prompt"])], ids=["dict", "data frame"])
def test_names_are_not_asked_as_prompts(client, rows):
    with pytest.raises(RequestError, match="must be a list"):
        client.batch(rows, **QUIET)


def test_a_result_comes_while_an_async_source_waits_for_it(server):
    async def labels():
        taken, found = asyncio.Event(), []

        async def rows():
            yield "First?"
            await taken.wait()
            yield "Second?"

        async with AsyncClient(server.url) as client:
            async for label, _ in client.as_completed(rows(), **QUIET):
                found.append(label)
                taken.set()
        return found

    assert asyncio.run(asyncio.wait_for(labels(), 60)) == [0, 1]


def test_a_logit_bias_may_have_numbers_for_keys(client, server):
    client.chat("Why?", budget=3, extra_body={"logit_bias": {5: 1}})
    assert [5, 1] in server.calls[0][1]["logit_bias"]


def test_a_hint_names_each_keyword_once(client):
    with pytest.raises(ThinkcapError) as caught:
        client.chat("Why?", zzz=1)
    assert str(caught.value).count("after_tool_budget") == 1
