"""`thinkcap check` against servers with known faults, and against the gateway."""

import json
import shlex
import subprocess
import sys

import pytest
from aiohttp import web

from thinkcap.check.examination import FIELDS

from support.cases import ENDLESS
from support.faulty import faulty_server
from support.gateway import gateway_before, stand_in
from support.script import run_on
from support.servers import free_port
from support.standin import KINDS

SOUND = {"honours": FIELDS, "keeps_room": True, "stops_in_thought": False}
HOSTILE = "\x1b]0;title\x07\x9b2J\u202e\r"


@pytest.fixture
def check(thinkcap):
    def check(*flags, **faults):
        with faulty_server(**faults) as (_, url):
            outcome = thinkcap("check", url, "--json", *flags)
        return outcome.status, json.loads(outcome.out)

    return check


def promises(result, verdict):
    return [name for name, finding in result["promises"].items() if finding["verdict"] == verdict]


@pytest.mark.parametrize("layout", ["parsed", "tags", "pre_opened"])
def test_each_field_is_honoured_refused_or_ignored(check, layout):
    honours, refuses = ("custom_params.thinking_budget", "reasoning_budget_tokens"), ("thinking.budget_tokens",)
    status, result = check(honours=honours, refuses=refuses, layout=layout)
    expected = dict.fromkeys(FIELDS, "ignored") | dict.fromkeys(honours, "honoured") | dict.fromkeys(refuses, "refused")
    assert (status, result["verdict"], result["fields"]) == (1, "fail", expected)
    assert promises(result, "broken") == ["answer_room", "stop_in_answer_only"]
    assert promises(result, "kept") == ["no_stray_marker", "no_second_turn"]
    assert list(result) == [
        "url",
        "server",
        "model",
        "verdict",
        "fields",
        "promises",
        "cure",
        "no_cure",
        "mode",
        "cost",
    ]


@pytest.mark.parametrize("layout", ["parsed", "tags"])
@pytest.mark.parametrize(
    ("fault", "broken"),
    [
        ({}, []),
        ({"wrap_up": " Time is up, so I will give the best answer that I have now."}, []),
        ({"keeps_room": False}, ["answer_room"]),
        ({"after_cut": ""}, ["answer_room"]),
        ({"after_cut": "so 12\n</think>\nIt is 12."}, ["no_stray_marker"]),
        ({"after_cut": "12\nuser\nAnd the hens?"}, ["no_second_turn"]),
        ({"after_cut": "\nassistant\n<think>\nso"}, ["no_stray_marker", "no_second_turn"]),
        ({"stops_in_thought": True}, ["stop_in_answer_only"]),
        ({"stops_in_thought": True, "opening": "Alright,"}, ["stop_in_answer_only"]),
    ],
)
def test_each_fault_is_found_and_no_other(check, layout, fault, broken):
    status, result = check(**SOUND | fault, layout=layout)
    assert (status, promises(result, "broken"), bool(result["cure"])) == (int(bool(broken)), broken, bool(broken))
    assert set(result["fields"].values()) == {"honoured"}


def test_a_reserve_or_a_short_thought_is_not_taken_for_a_cap(check):
    for faults in ({"keeps_room": True}, {"thought_words": 18}):
        status, result = check(**faults)
        assert (status, set(result["fields"].values())) == (1, {"ignored"})
    assert promises(result, "unknown") == ["answer_room", "no_stray_marker", "no_second_turn"]


def test_a_server_that_refuses_every_budget_fails(check):
    status, result = check(**SOUND, refuses=FIELDS)
    assert (status, set(result["fields"].values())) == (1, {"refused"})


@pytest.mark.parametrize(("words", "why"), [(0, "no reasoning"), (6, "too short")])
def test_it_could_not_tell_on_a_model_that_hardly_reasons(check, words, why):
    status, result = check(thought_words=words, refuses=FIELDS[:1])
    assert (status, result["verdict"], result["cure"]) == (3, "unknown", None)
    assert [*result["fields"].values()] == ["refused"] + ["unknown"] * (len(FIELDS) - 1)
    assert all(why in finding["detail"] for finding in result["promises"].values())


@pytest.mark.parametrize("kind", KINDS)
def test_the_gateway_passes(thinkcap, kind):
    with gateway_before(kind, api_key="sesame") as running:
        running.upstream.say(ENDLESS)
        outcome = thinkcap("check", f"{running.url}/v1", "--api-key", "sesame")
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out.startswith(f"toy on thinkcap at {running.url}\n")
    assert (outcome.out.count("honoured"), outcome.out.count("kept")) == (len(FIELDS), 4)


def test_it_sends_as_little_as_its_help_says(thinkcap):
    with faulty_server(**SOUND) as (server, url):
        thinkcap("check", url)
    assert f"at most {len(server.chats)} short chats" in " ".join(thinkcap("check", "--help").out.split())
    assert sum(chat["max_tokens"] for chat in server.chats) < 700


def test_the_cure_is_quoted_and_holds_no_secret(thinkcap, monkeypatch):
    monkeypatch.setenv("THINKCAP_CHECK_KEY", "sesame")
    with faulty_server("/a&b", key="sesame") as (_, url):
        outcome = thinkcap("check", url.replace("//", "//me:password@"))
    assert outcome.out.splitlines()[-1] == f"  thinkcap serve --upstream {shlex.quote(url)}"
    assert "THINKCAP_UPSTREAM_KEY" in outcome.out
    assert "sesame" not in outcome.out and "password" not in outcome.out


def test_no_cure_is_offered_for_a_server_on_which_no_cut_could_be_made(check):
    status, result = check(owner="someone")
    assert (status, result["server"], result["cure"]) == (1, None, None)
    assert "probes are not scripted" in result["no_cure"]


def test_a_server_that_hides_its_tokenizer_is_cured_once_it_is_named(thinkcap):
    with stand_in("text") as server:
        server.say(run_on())
        server.card, uncut = {"id": "./toy"}, {"choices": [{"message": {"reasoning": run_on(40)}}]}
        server.intercept = lambda path, _: uncut if path == "/v1/chat/completions" else None
        bare = thinkcap("check", server.url)
        named = thinkcap("check", server.url, "--tokenizer", folder := server.tokenizer.name_or_path)
    assert "could not cut a thought" in bare.out and "--tokenizer" in bare.out and "thinkcap serve" not in bare.out
    assert named.out.endswith(f"--upstream {server.url} --tokenizer {folder}\n")


def test_one_of_several_models_is_chosen(check):
    assert check("--model", "b", models=("a", "b"), **SOUND)[1]["model"] == "b"


@pytest.mark.parametrize(
    ("faults", "flags", "message"),
    [
        ({"models": ("a", "b")}, (), "choose one with --model: a, b"),
        ({"models": ()}, (), "lists no models"),
        ({"key": "sesame"}, (), "wants a key; give it with --api-key"),
        ({"key": "sesame"}, ("--api-key", "wrong-key"), "wants another key"),
        ({"instead": lambda: web.json_response({"error": "no such\nmodel"}, status=404)}, (), "answered 404: no such"),
        ({"instead": lambda: web.json_response({"choices": []})}, (), "not a chat completion"),
        ({"instead": lambda: web.Response(text="hello")}, (), "not JSON"),
    ],
)
def test_an_error_is_one_line(thinkcap, faults, flags, message):
    with faulty_server(**faults) as (_, url):
        outcome = thinkcap("check", url, *flags)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert message in outcome.err
    assert "upstream" not in outcome.err and "wrong-key" not in outcome.err


def test_a_bad_address_or_key_is_named(thinkcap):
    url = f"127.0.0.1:{free_port()}"
    assert "cannot be reached" in thinkcap("check", url).err
    assert "must look like" in thinkcap("check", f"ftp://{url}").err
    assert "--api-key" in thinkcap("check", url, "--api-key", "two\nlines").err


@pytest.mark.parametrize("flags", [(), ("--json",)])
@pytest.mark.parametrize(
    "faults",
    [
        SOUND | {"models": (HOSTILE,), "after_cut": f"</think>{HOSTILE}."},
        {"instead": lambda: web.json_response({"error": HOSTILE}, status=500)},
    ],
)
def test_the_servers_text_does_not_drive_the_terminal(thinkcap, faults, flags):
    with faulty_server(**faults) as (_, url):
        _, out, err = thinkcap("check", url, *flags)
    assert "title" in out + err
    assert (out + err).replace("\n", "").isprintable()


def test_help_imports_nothing_heavy():
    code = "import sys; from thinkcap.cli import main; main(['check', '--help']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"aiohttp", "numpy", "transformers"}.intersection(modules)
