"""What `tune` recommends is served as it was measured."""

import csv
import json
import shlex
from pathlib import Path

import msgspec
import pytest

from thinkcap import Client
from thinkcap.gateway.policy.config import Config

from support.gateway import gateway, stand_in
from support.script import Script, run_on

SCHEMA = {"type": "object", "properties": {"b": {"type": "object"}, "a": {"const": None}}, "required": ["b"]}
SYSTEM = "Be \"brief\",\n\\ '兔' \x1b[2J"
RIGHT = '{"b":{}}'
CHAT = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Why?"}]


@pytest.fixture(params=["llamacpp"])
def server(request, tmp_path, monkeypatch):
    """Its thought never ends, and it is right only if what it has been sent holds the word `needs`."""
    monkeypatch.chdir(tmp_path)
    write_rows({"question": "Why?", "answer": RIGHT})
    with stand_in(request.param, "tags" if request.param == "vllm" else "pre_opened") as upstream:

        def writes(prompt, body):
            answer = RIGHT if upstream.needs in upstream.tokenizer.decode(body["prompt"]) else upstream.otherwise
            if prompt.endswith("</think>\n\n"):
                return Script(upstream.tokenizer, f"{answer}<|im_end|>")
            opening = "" if "<think>" in prompt else "<think>"
            return Script(upstream.tokenizer, [opening, run_on(400)], f"{answer}<|im_end|>")

        upstream.writes, upstream.needs, upstream.otherwise = writes, "Hurry", "{}"
        yield upstream


@pytest.fixture
def tune(thinkcap, server, monkeypatch):
    monkeypatch.setenv("THINKCAP_UPSTREAM", server.url)
    command = ["tune", "quiz.jsonl", "--max-tokens", 120, "--budgets", 24, "--message", "Hurry", "--thresholds", ""]

    def tune(*flags, as_json=True):
        outcome = thinkcap(*command, *flags, *["--json"] * as_json)
        return json.loads(outcome.out) if as_json else outcome

    return tune


def write_rows(*rows):
    Path("quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))


def sent(server):
    """The calls since the last look, less the limits on their length, which differ where `tune` replays a thought."""
    bodies = [{k: v for k, v in body.items() if k not in ("n_predict", "max_tokens")} for _, body, _ in server.calls]
    server.calls.clear()
    return bodies


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


@pytest.mark.parametrize("server", ["llamacpp", "vllm"], indirect=True)
@pytest.mark.parametrize(
    ("row", "flags", "needs", "recommended"),
    [
        ({}, ["--system", SYSTEM, "--schema", json.dumps(SCHEMA)], "Hurry", 'budget 24, "Hurry"'),
        ({"system": SYSTEM, "schema": SCHEMA}, ["--start", "<think>", "--end", "</think>"], "", "thinking off"),
    ],
)
def test_the_gateway_and_the_client_line_send_what_tune_sent(tune, server, row, flags, needs, recommended):
    write_rows({"question": "Why?", "answer": RIGHT, **row})
    server.needs = needs
    summary = tune(*flags, "--temperature", 0.25, "--seed", 7)
    measured = sent(server)
    assert (summary["recommended"], summary["config"]) == (recommended, "quiz-tune/thinkcap.toml")

    with gateway(Config(Path(summary["config"])), model_name="tuned") as running:
        served = running.chat(CHAT[1:]).choices[0].message.content
    by_gateway = sent(server)
    reply = eval(summary["client"], {"Client": Client, "prompt": "Why?"})

    assert (served, reply.content, sent(server)) == (RIGHT, RIGHT, by_gateway)
    assert by_gateway[-1] in measured  # Its prompt holds the question, the thought and the cut.
    assert (by_gateway[-1]["temperature"], by_gateway[-1]["seed"]) == (0.25, 7)
    assert json.dumps(SCHEMA) in json.dumps(by_gateway[-1])
    assert SYSTEM in server.tokenizer.decode(by_gateway[-1]["prompt"])
    assert Config(Path(summary["config"])).aliases["tuned"].max_tokens == 120


def test_the_printed_lines_can_be_pasted(tune, thinkcap, server, monkeypatch):
    lines = tune("--system", SYSTEM, "--out", "my out", as_json=False).out.splitlines()
    command, client = (line.strip() for line in lines if line.startswith("    "))
    monkeypatch.delenv("THINKCAP_UPSTREAM")

    assert thinkcap(*shlex.split(command)[1:], "--check").status == 0
    assert eval(client, {"Client": Client, "prompt": "Why?"}).content == RIGHT
    assert SYSTEM in server.tokenizer.decode(server.calls[-1][1]["prompt"])


def test_a_chat_that_holds_the_system_prompt_does_not_get_it_twice(tune, server):
    write_rows({"messages": CHAT, "answer": RIGHT})
    line, measured = tune()["client"], sent(server)

    eval(line, {"Client": Client, "prompt": CHAT})
    assert sent(server)[-1] in measured


def test_the_files_upstream_comes_before_the_same_one_in_the_environment(tune, thinkcap, monkeypatch):
    served = []
    monkeypatch.setattr("thinkcap.gateway.ops.supervisor.serve", lambda settings, *_: served.append(settings) or 0)
    thinkcap(*shlex.split(tune("--start", "<think>", "--end", "</think>")["command"])[1:])

    assert [source.keywords["start"] for source in served[0].sources] == ["<think>"]


def test_a_key_is_written_nowhere(tune, server):
    summary = tune("--upstream-key", "hunter2")

    assert "hunter2" not in json.dumps(summary) + Path(summary["config"]).read_text()
    assert (f"--upstream {server.url} " in summary["command"], "api_key=api_key" in summary["client"]) == (True, True)


def test_what_differs_between_rows_is_left_to_the_request(tune):
    own = {"question": "How?", "context": "So.", "system": "Be kind.", "schema": SCHEMA}
    write_rows({"question": "Why?", "answer": RIGHT}, own | {"answer": RIGHT})
    summary = tune("--system", "Be brief.")

    alias = msgspec.toml.decode(Path(summary["config"]).read_bytes())["aliases"]["tuned"]
    assert (alias["system"], "schema" in alias) == ("Be brief.", False)
    assert ("own system prompts and schemas" in summary["notes"][-2], r"'So.\n\nHow?'" in summary["notes"][-1]) == (
        1,
        1,
    )


@pytest.mark.parametrize(("field", "name"), [("config", "thinkcap.toml"), ("wrong", "wrong.csv")])
def test_only_an_unedited_file_of_its_own_is_replaced(tune, field, name):
    Path(name).write_text("# Mine.")
    second = Path(tune("--out", ".")[field])
    first_run = second.read_bytes()
    write_rows({"question": "Why?", "answer": "{}"}, {"question": "How?", "answer": "7"})

    assert (Path(tune("--out", ".")[field]), second.read_bytes() != first_run) == (second, True)
    second.write_bytes(edited := second.read_bytes() + b"# Checked.\n")
    assert Path(tune("--out", ".")[field]).stem.endswith("-3")
    assert (Path(name).read_text(), second.read_bytes()) == ("# Mine.", edited)


def test_wrong_rows_are_listed_as_text_even_if_nothing_is_recommended(tune, server):
    server.needs, server.otherwise = "never", "@SUM(1)"
    write_rows({"question": '=1+1, "兔"\n\x1b[2J', "answer": "-5"}, {"question": "+Why?", "answer": "-2+x"})
    out = tune(as_json=False).out

    assert [[*row.values()][:4] for row in read_csv("quiz-tune/wrong.csv")] == [
        ["1", '\'=1+1, "兔"\n\ufffd[2J', "-5", "'@SUM(1)"],
        ["2", "'+Why?", "'-2+x", "'@SUM(1)"],
    ]
    assert "line 1: expected '-5', got '@SUM(1)'" in out
    assert not Path("quiz-tune/thinkcap.toml").exists()


def test_only_the_recommended_settings_wrong_rows_are_listed(tune):
    write_rows({"question": "Why?", "answer": RIGHT}, {"question": "How?", "answer": "7"})

    [row] = read_csv(tune()["wrong"])
    assert (row["line"], row["answer"], row["closed_by"], row["right_with_no_budget"]) == ("2", RIGHT, "budget", "no")


@pytest.mark.parametrize("saved", [SCHEMA, {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}])
def test_a_schemas_file_serves_each_row_that_has_none(tune, server, saved):
    write_rows({"question": "Why?", "answer": RIGHT}, {"question": "How?", "answer": RIGHT, "schema": {"enum": [1]}})
    Path("schema.json").write_text(json.dumps(saved), "utf-16")
    tune("--schema", "schema.json")

    held = [body for body in sent(server) if "json_schema" in body]
    found = {("Why?" in server.tokenizer.decode(body["prompt"]), json.dumps(body["json_schema"])) for body in held}
    assert found == {(True, json.dumps(SCHEMA)), (False, '{"enum": [1]}')}


@pytest.mark.parametrize(
    ("given", "cause"),
    [("absent.json", "cannot read absent.json"), ("{'type'", "line 1 column 2"), ("quiz.jsonl", "no keyword")],
)
def test_a_bad_schema_is_refused_before_any_generation(tune, server, given, cause):
    status, _, err = tune("--schema", given, as_json=False)
    assert (bool(status), cause in err, server.calls) == (True, True, [])
