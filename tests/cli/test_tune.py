import csv
import json
import shlex
from pathlib import Path

import pytest
from aiohttp import web

from thinkcap import Client
from thinkcap.gateway.policy.config import Config
from thinkcap.tuning.results import locked

from support.cases import CLOSE
from support.gateway import gateway, in_thread, listen, site
from support.script import Script, run_on
from support.standin import StandIn
from support.thinker import thinker_folder
from support.tool_loop import TOOLS, hermes
from support.toy import toy_tokenizer

QUESTIONS = "question,answer\nShort?,42\nLong?,42\nEndless?,7\n"
THOUGHTS = {"Short?": f"{run_on(10)}{CLOSE}42<|im_end|>", "Long?": f"{run_on(40)}. so</think>\n\n42<|im_end|>"}
STORED = Path(__file__).with_name("tune_results_v1.jsonl")


@pytest.fixture(params=["llamacpp"])
def server(request, tmp_path, monkeypatch):
    """A model that is right only if it has thought for over 20 tokens, or for as long as it wanted."""
    monkeypatch.chdir(tmp_path)
    Path("quiz.csv").write_text(QUESTIONS)
    upstream, (listener, url) = StandIn(request.param, toy_tokenizer("pre_opened")), listen()

    def writes(prompt, body):
        wants = next((text for question, text in THOUGHTS.items() if question in prompt), run_on(400))
        sent = body["prompt"] if isinstance(body["prompt"], str) else upstream.tokenizer.decode(body["prompt"])
        if sent.endswith("<think>\n\n</think>\n\n"):
            return Script(upstream.tokenizer, "7<|im_end|>")
        return Script(upstream.tokenizer, wants, f"{42 if len(sent[len(prompt) :].split()) > 25 else 0}<|im_end|>")

    upstream.writes = writes
    upstream.command = ["tune", "quiz.csv", "--upstream", url, "--model", "toy", "--max-tokens", 100]
    upstream.command += ["--budgets", "16,32", "--margins", "6", "--message", "so then"]
    with in_thread(site(upstream.application(), listener)):
        yield upstream


@pytest.mark.parametrize("server", ["llamacpp", "vllm", "ollama"], indirect=True)
def test_a_sweep_thinks_once_and_recommends_the_cheapest_of_the_best(thinkcap, server):
    summary = json.loads(thinkcap(*server.command, "--json").out)

    assert [(row["setting"], row["right"], row["empty_answers"]) for row in summary["scores"]] == [
        ("no budget", 2, 1),
        ("answer reserve", 2, 0),
        ("margin 6", 2, 0),
        ("budget 32", 2, 0),
        ('budget 32, "so then"', 2, 0),
        ("budget 16", 1, 0),
        ('budget 16, "so then"', 1, 0),
        ("thinking off", 1, 0),
    ]
    assert (summary["command"], summary["settled"]) == (
        "thinkcap serve --config quiz-tune/thinkcap.toml --budget 32",
        False,
    )
    prompts = [body["prompt"] for _, body, _ in server.calls]
    texts = [prompt if isinstance(prompt, str) else server.tokenizer.decode(prompt) for prompt in prompts]
    assert sum("</think>" not in text for text in texts) == 3
    assert sum("Short?" in text for text in texts) == 2  # Left alone, and with thinking off.
    assert Path("quiz-tune/chart.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_sweep_resumes_with_nothing_lost(thinkcap, server):
    whole, calls = thinkcap(*server.command, "--out", "whole", "--json").out, len(server.calls)

    async def die(request, sent):
        return web.json_response({"error": "gone"}, status=500) if len(server.calls) > calls + 5 else None

    server.interfere = die
    status, _, err = thinkcap(*server.command, "--parallel", 1)
    assert (status, "the question on line 3 failed" in err) == (1, True)
    with Path("quiz-tune/results.jsonl").open("a") as results:
        results.write('{"type":"outcome","quest')

    server.interfere = None
    assert thinkcap(*server.command, "--json").out == whole.replace("whole/", "quiz-tune/")
    assert len(server.calls) == 2 * calls + 2  # Only the call that failed, and its one retry, were extra.
    assert "too small to tell" in thinkcap(*server.command).out
    assert len(server.calls) == 2 * calls + 2


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text.replace('"version":1', '"version":2'), "needs a newer thinkcap"),
        (lambda text: text.replace('"max_tokens":100', '"max_tokens":99'), "made with max_tokens 99, not 100"),
        (lambda text: text.replace("\n", "\nnonsense\n", 1), "line 2"),
        (lambda text: "my notes", "not a results file"),
    ],
)
def test_other_results_are_refused_and_kept(thinkcap, server, edit, cause):
    Path("quiz-tune").mkdir()
    Path("quiz-tune/results.jsonl").write_text(text := edit(STORED.read_text()))
    assert cause in thinkcap(*server.command).err
    assert Path("quiz-tune/results.jsonl").read_text() == text


def _props(server, **changes):
    usual = {"chat_template": server.tokenizer.chat_template, "default_generation_settings": {"n_ctx": 4096}}
    server.intercept = lambda path, _: usual | {"eos_token": "<|im_end|>"} | changes if path == "/props" else None


@pytest.mark.parametrize(
    ("server", "serve", "fact"),
    [
        ("llamacpp", lambda server, mark: _props(server, model_path=f"/{mark}/model.gguf"), "path"),
        ("llamacpp", lambda server, mark: server.card.update(meta={"size": ord(mark)}), "size"),
        (
            "llamacpp",
            lambda server, mark: _props(server, chat_template=f"{{# {mark} #}}{server.tokenizer.chat_template}"),
            "chat template",
        ),
        ("sglang", lambda server, mark: server.server_info.update(model_path=mark), "path"),
    ],
    indirect=["server"],
)
def test_another_model_under_the_same_name_is_refused(thinkcap, server, serve, fact):
    Path("quiz-tune").mkdir()
    Path("quiz-tune/results.jsonl").write_text(STORED.read_text())
    serve(server, "a")
    assert thinkcap(*server.command).status == 0
    serve(server, "b")
    status, out, err = thinkcap(*server.command)
    assert (status, out, f"another model of this name: its {fact} was" in err, server.calls) == (1, "", True, [])


def test_the_same_model_resumes_at_another_address(thinkcap, server):
    first, calls, (listener, url) = thinkcap(*server.command, "--json").out, len(server.calls), listen()
    with in_thread(site(server.application(), listener)):
        again = thinkcap(*server.command, "--json", "--upstream", url).out
    assert (json.loads(again)["scores"], len(server.calls)) == (json.loads(first)["scores"], calls)


def test_a_folder_takes_one_run_at_a_time(thinkcap, server):
    with locked(Path("quiz-tune")):
        status, _, err = thinkcap(*server.command)
    assert (status, "another run is using quiz-tune" in err, server.calls) == (1, True, [])
    assert not Path("quiz-tune/results.jsonl").exists()


def test_a_broken_tool_call_is_a_wrong_answer(thinkcap, server):
    call = {"name": "weather", "arguments": {"city": "Paris"}}
    Path("quiz.csv").write_text(json.dumps({"question": "Rain?", "tools": TOOLS, "answer": call}))
    broken = '<tool_call>\n{"name": oops}\n</tool_call><|im_end|>'

    def writes(prompt, body):
        if prompt.endswith("</think>\n\n"):
            return Script(server.tokenizer, hermes("weather", city="Paris") + "<|im_end|>")
        return Script(server.tokenizer, run_on(20) + CLOSE + broken, broken)

    server.writes = writes
    summary = json.loads(thinkcap(*server.command, "--max-tokens", 200, "--json").out)
    reserve = summary["scores"][1]
    assert (summary["recommended"], reserve["right"], reserve["empty_answers"]) == ("thinking off", 0, 0)
    assert reserve["mean_tokens"] > reserve["mean_reasoning_tokens"] == 20
    assert "7 answers held a broken tool call" in " ".join(summary["notes"])


def test_nothing_is_recommended_if_every_setting_scores_0(thinkcap, server):
    Path("quiz.csv").write_text("question,answer\nShort?,forty-two\n")
    status, out, err = thinkcap(*server.command)
    assert (status, "thinkcap serve" in out, "Grading may be at fault" in err) == (0, False, True)
    summary = json.loads(thinkcap(*server.command, "--json").out)
    assert (summary["recommended"], summary["command"], summary["settled"]) == (None, None, False)


def test_a_schema_and_tools_reach_the_model_under_every_setting(thinkcap, server):
    call = {"name": "weather", "arguments": {"city": "Paris"}}
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Legs?"}]
    rows = [
        {"messages": chat, "schema": {"type": "object"}, "answer": {"legs": 4}},
        {"question": "Rain?", "tools": TOOLS, "answer": call},
    ]
    Path("quiz.csv").write_text("\n".join(map(json.dumps, rows)))

    def writes(prompt, body):
        answer = '{"legs":4}' if "json_schema" in body else hermes("weather", city="Paris")
        answer = f"{answer if 'weather' in prompt or 'json_schema' in body else 'four'}<|im_end|>"
        if prompt.endswith("</think>\n\n"):
            return Script(server.tokenizer, answer)
        return Script(server.tokenizer, run_on(20) + CLOSE + answer, answer)

    server.writes = writes
    summary = json.loads(thinkcap(*server.command, "--max-tokens", 200, "--json").out)
    assert {row["setting"]: row["right"] for row in summary["scores"] if row["right"] != 2} == {}
    # Once for all the settings that never cut, once for each of the two that do, and once with thinking off.
    assert sum("json_schema" in body for _, body, _ in server.calls) == 4


def test_the_users_text_stays_text(thinkcap, server):
    message, name = "=1+1; $\\frac{$ 兔 '`", "=$\\bad{$.csv"
    Path(name).write_text(QUESTIONS)
    server.command[1], server.command[-1] = name, message
    assert thinkcap(*server.command, "--budgets", 64, "--out", "out").status == 0
    with Path("out/table.csv").open(encoding="utf-8-sig", newline="") as file:
        assert f'budget 64, "{message}"' in [row["setting"] for row in csv.DictReader(file)]


@pytest.mark.parametrize("rows", ["question,\x1b[2J\nShort?,a\n", "question,answer,\x9b2J\nShort?,42,a\n", "\x1b[2J,a"])
def test_no_control_code_reaches_the_terminal(thinkcap, server, rows):
    server.command[1] = name = "\x1b[2J.csv"
    Path(name).write_text(rows, "utf-8")
    _, out, err = thinkcap(*server.command)
    assert r"\x1b[2J.csv" in err
    assert (out + err).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--budgets", "1.5"], "--budgets"),
        (["--margins", "nan"], "--margins"),
        (["--tolerance", "-1"], "--tolerance"),
        (["--max-tokens", "3"], "raise max_tokens"),
        (["--message", "</think>"], "holds a marker"),
        (["--answer-column", "gold"], "line 2: there is no answer"),
        (["--out", "quiz.csv"], "--out"),
    ],
)
def test_bad_input_gets_one_line_before_any_generation(thinkcap, server, arguments, cause):
    status, out, err = thinkcap(*server.command, *arguments)
    assert (bool(status), out, err.count("\n"), server.calls) == (True, "", 1, [])
    assert cause in err


def test_with_real_weights_a_branch_is_what_run_gives(thinkcap, tmp_path):
    (tmp_path / "quiz.jsonl").write_text(json.dumps({"question": "Why is the sky blue?", "answer": "air"}))
    shared = ["--model", thinker_folder(), "--max-tokens", 24, "--temperature", 0, "--json"]
    sweep = ["tune", tmp_path / "quiz.jsonl", "--budgets", 6, "--message", "", "--out", tmp_path]
    sweep += ["--grade", "operator:ne"]  # Any answer will do, and some setting must score to be recommended.
    summary = json.loads(thinkcap(*sweep, *shared).out)
    assert shlex.split(summary["command"])[2:4] == ["--model", str(thinker_folder())]
    records = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    [branch] = [record for record in records if record.get("setting") == {"budget": 6}]
    ran = json.loads(thinkcap("run", "Why is the sky blue?", "--budget", 6, *shared).out)
    assert (branch["content"], branch["reasoning_tokens"]) == (ran["content"], 6)
    with gateway(Config(Path(summary["config"])), model_name="tuned", model=thinker_folder()) as running:
        served = running.chat([{"role": "user", "content": "Why is the sky blue?"}]).choices[0].message.content
    assert served == eval(summary["client"], {"Client": Client, "prompt": "Why is the sky blue?"}).content
