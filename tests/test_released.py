"""What version 0.1.0 offered. More may be added to the product, but nothing here may go."""

import importlib
import inspect
import json
import subprocess
import sys
from dataclasses import asdict
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from typer.main import get_command

import thinkcap
from thinkcap.cli import app, main

from support.cases import ANSWER, CLOSE, ENDLESS, cut
from support.fakes import sglang, vllm
from support.gateway import QUESTION, eventually, in_thread, listen, site
from support.plugins import environment, rambler
from support.script import run_on
from support.servers import fetch, free_port, is_healthy
from support.standin import MODEL, StandIn
from support.toy import prompt_ids, toy_tokenizer

REPORT_FIELDS = ["requested_budget", "budget", "reasoning_tokens", "forced_tokens", "eos_token_id", "closed_by"]


def test_the_packages_names():
    errors = {"BudgetError", "FormatError", "ModelError", "ThinkcapError"}
    assert errors | {"ClosedBy", "Report", "Response"} <= set(thinkcap.__all__)
    assert all(issubclass(getattr(thinkcap, name), thinkcap.ThinkcapError) for name in errors)
    assert issubclass(thinkcap.BudgetError, ValueError) and issubclass(thinkcap.FormatError, ValueError)
    causes = "model tool_call eos budget answer_reserve loop confidence deadline request"
    assert set(causes.split()) <= set(thinkcap.ClosedBy.__args__)


def test_a_response_and_its_report_keep_their_fields_in_order():
    response = thinkcap.Response("so", "42", "stop", thinkcap.Report(9, 8, 7, 3, 2, "budget"))
    report = dict(zip(REPORT_FIELDS, [9, 8, 7, 3, 2, "budget"], strict=True))
    assert report.items() <= asdict(response.report).items()
    assert report.items() <= response.to_dict()["report"].items()
    for name, value in {"reasoning": "so", "content": "42", "finish_reason": "stop"}.items():
        assert getattr(response, name) == response.to_dict()[name] == value


@pytest.mark.parametrize(
    ("engine", "name", "positional", "keywords"),
    [
        ("transformers", "ThinkingBudget", "tokenizer budget", "max_tokens model"),
        ("transformers", "ThinkingBudget.results", "self output prompt_length", ""),
        ("llama_cpp", "ThinkingBudget", "llm budget", "max_tokens"),
        ("llama_cpp", "ThinkingBudget.result", "self tokens", ""),
        ("mlx", "ThinkingBudget", "tokenizer budget", "max_tokens prompt"),
        ("mlx", "ThinkingBudget.result", "self tokens", ""),
        ("onnxruntime_genai", "ThinkingBudget", "tokenizer budget", "model max_tokens"),
        ("onnxruntime_genai", "ThinkingBudget.generate", "self generator params input_ids on_text", ""),
        (
            "tensorrt_llm",
            "add_thinking_budget_logits_processor",
            "sampling_params",
            "reasoning_parser tokenizer chat_template_kwargs",
        ),
        (
            "tensorrt_llm",
            "ThinkingBudgetLogitsProcessor",
            "thinking_token_budget reasoning_start_token_ids reasoning_end_token_ids",
            "",
        ),
    ],
)
def test_an_adapters_parameters(engine, name, positional, keywords):
    member = importlib.import_module(f"thinkcap.engines.{engine}")
    for part in name.split("."):
        member = getattr(member, part)
    signature, positional, keywords = inspect.signature(member), positional.split(), keywords.split()
    bound = signature.bind(*positional, **{keyword: keyword for keyword in keywords})
    assert bound.arguments == {parameter: parameter for parameter in positional + keywords}


@pytest.mark.parametrize("engine", ["transformers", "llama_cpp", "mlx", "onnxruntime_genai", "tensorrt_llm"])
def test_an_adapters_keyword_options(engine):
    tokenizer = toy_tokenizer("pre_opened")
    script = rambler(tokenizer)
    options = {"answer_tokens": 9, "message": "so then", "window": 0, "tools": False, "loop_rescue": False}
    options |= {"confidence_margin": 0.1, "eos_token_ids": [tokenizer.eos_token_id], "chat_template_kwargs": {}}
    options |= {"start": "<think>", "end": "</think>", "close": CLOSE}
    driver = importlib.import_module(f"support.drivers.{engine}")
    driver.play(tokenizer, prompt_ids(tokenizer), script, 20, 200, **options)
    assert script.text.endswith(f"so then{CLOSE}{ANSWER}")


def through_vllm(tokenizer, script, fields, variables):
    with environment(**variables):
        runner = vllm.Runner(tokenizer)
    runner.admit(prompt_ids(tokenizer), script, vllm.sampling_params(40, **fields))
    runner.run()


def through_sglang(tokenizer, script, fields, variables):
    with sglang.server(tokenizer, **variables) as server:
        server.admit(prompt_ids(tokenizer), script, 40, custom_params=fields)
        server.run()


@pytest.mark.parametrize("play", [through_vllm, through_sglang])
class TestPlugIns:
    @pytest.mark.parametrize(
        ("fields", "variables", "expected"),
        [
            ({"thinking_budget": 3}, {}, cut(3)),
            ({"thinking_budget": -1, "answer_tokens": 30}, {}, cut(5)),
            ({}, {"budget": 4}, cut(4)),
            ({"thinking_budget": 9}, {"max_budget": 2}, cut(2)),
            ({"thinking_budget": 12}, {"message": "so then"}, f"so then{CLOSE}{ANSWER}"),
            ({}, {"budget": 4, "start": "<think>", "end": "</think>", "close": "</think>"}, f"{run_on(4)}</think>42"),
        ],
    )
    def test_fields_and_variables_take_effect(self, play, fields, variables, expected):
        tokenizer = toy_tokenizer("pre_opened")
        play(tokenizer, script := rambler(tokenizer), fields, variables)
        assert expected in script.text

    @pytest.mark.parametrize("name", ["thinking_window", "thinking_tools", "loop_rescue", "confidence_margin"])
    def test_the_other_fields_are_read(self, play, name):
        """A plug-in passes over names that are not its own, so only a refusal shows that it knows one."""
        tokenizer = toy_tokenizer("pre_opened")
        play(tokenizer, rambler(tokenizer), {"thinking_budget": 3, name: 1}, {})
        with pytest.raises(thinkcap.BudgetError, match=name):
            play(tokenizer, rambler(tokenizer), {"thinking_budget": 3, name: "bad"}, {})


def test_the_entry_points():
    assert entry_points(group="console_scripts")["thinkcap"].load() is main
    assert entry_points(group="sglang.srt.plugins")["thinkcap"].load() is sglang.register


MARKER_FLAGS = "start end close"
BUDGET_FLAGS = "budget answer-tokens message window loop-rescue confidence-margin think-seconds"
FLAGS = {
    "run": f"model max-tokens system json temperature seed no-loop-rescue {BUDGET_FLAGS} {MARKER_FLAGS}",
    "inspect": f"json {MARKER_FLAGS}",
    "check": "model api-key json",
    "tune": "upstream model max-tokens budgets message margins grade tolerance question-column answer-column limit "
    f"system temperature seed parallel out json upstream-key tokenizer {MARKER_FLAGS}",
    "serve": "upstream model max-budget config host port api-key upstream-key tokenizer mode workers max-concurrency "
    f"stall-seconds drain-seconds no-loop-rescue {BUDGET_FLAGS} {MARKER_FLAGS}",
}
VARIABLES = [
    ("check", "api-key", "THINKCAP_CHECK_KEY"),
    ("tune", "upstream-key", "THINKCAP_UPSTREAM_KEY"),
    *(
        ("serve", flag, f"THINKCAP_{flag.upper().replace('-', '_')}")
        for flag in FLAGS["serve"].split()
        if flag != "no-loop-rescue"
    ),
]


def parameters_by_flag(command):
    return {flag.removeprefix("--"): each for each in command.params for flag in [*each.opts, *each.secondary_opts]}


@pytest.mark.parametrize("name", FLAGS)
def test_a_commands_flags(name):
    assert set(FLAGS[name].split()) <= parameters_by_flag(get_command(app).commands[name]).keys()


def test_the_version_flag(capsys):
    assert (main(["--version"]), capsys.readouterr().out.split()[0]) == (0, "thinkcap")


@pytest.mark.parametrize(("name", "flag", "variable"), VARIABLES)
def test_a_variable_stands_for_its_flag(name, flag, variable, monkeypatch):
    monkeypatch.setenv(variable, "steer" if flag == "mode" else "1")
    command = get_command(app).commands[name]
    context = command.make_context(name, [] if name == "serve" else ["argument"])
    assert context.get_parameter_source(parameters_by_flag(command)[flag].name).name == "ENVIRONMENT"


RULES = """
budget = {budget}
max_budget = 30
answer_tokens = 8
message = ""
window = 0
loop_rescue = true
confidence_margin = 0.1
think_seconds = 600.0
efforts = {{minimal = 1, low = {low}, medium = 11, high = 12, xhigh = 13, max = -1}}
"""
CONFIG = f'version = 1{RULES.format(budget=7, low=9)}[models."{MODEL}"]{RULES.format(budget=6, low=4)}'


@pytest.fixture(scope="module")
def upstream():
    server, (listener, url) = StandIn("vllm", toy_tokenizer("pre_opened")), listen()
    server.say(ENDLESS)
    server.url = url
    with in_thread(site(server.application(), listener)):
        yield server


@pytest.fixture(scope="module")
def url(upstream, tmp_path_factory):
    """`thinkcap serve`, under a version 1 config file with every key."""
    (config := tmp_path_factory.mktemp("released") / "thinkcap.toml").write_text(CONFIG)
    port = str(free_port())
    command = [sys.executable, "-m", "thinkcap", "serve", "--upstream", upstream.url, "--config", config]
    with subprocess.Popen([*command, "--port", port]) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            eventually(lambda: process.poll() is not None or is_healthy(f"{url}/v1/models"), seconds=300)
            yield url
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("fields", "budget"), [({}, 6), ({"reasoning_effort": "low"}, 4), ({"thinking_budget": -1}, 30)]
)
def test_a_config_file_of_version_1_is_in_force(url, fields, budget):
    reply = json.loads(fetch(f"{url}/v1/chat/completions", {"model": MODEL, "messages": QUESTION, **fields})[1])
    assert reply["thinkcap"].keys() >= set(REPORT_FIELDS)
    assert reply["thinkcap"]["reasoning_tokens"] == budget


@pytest.mark.parametrize("prefix", ["/v1", ""])
@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/chat/completions", {"messages": QUESTION}, "thinkcap"),
        ("/completions", {"prompt": "<|im_start|>assistant\n<think>\n", "max_tokens": 64}, "thinkcap"),
        ("/messages", {"messages": QUESTION, "max_tokens": 64}, "thinkcap"),
        ("/messages/count_tokens", {"messages": QUESTION}, "input_tokens"),
        ("/responses", {"input": "How many legs?"}, "thinkcap"),
    ],
)
def test_the_routes(url, prefix, route, body, field):
    status, text = fetch(url + prefix + route, {"model": MODEL, **body})
    assert (status, field in json.loads(text)) == (200, True), text


def test_health_models_and_metrics(url):
    assert json.loads(fetch(f"{url}/health")[1])["status"] == "ok"
    assert json.loads(fetch(f"{url}/v1/models")[1])["data"][0]["id"] == MODEL
    fetch(f"{url}/v1/chat/completions", {"model": MODEL, "messages": QUESTION})
    page = fetch(f"{url}/metrics")[1]
    samples = ["requests_total{", "open_requests", "added_latency_seconds_bucket{", "reasoning_tokens_bucket{"]
    samples += ["closes_total{", "empty_answers_total"]
    assert [sample for sample in samples if f"\nthinkcap_{sample}" not in page] == []
    assert all(label in page for label in ('route="/chat/completions"', 'status="200"', 'cause="budget"'))


def test_tune_results_of_version_1_resume_with_no_generation(upstream, tmp_path, capsys):
    (tmp_path / "quiz.csv").write_text("question,answer\nShort?,42\nLong?,42\nEndless?,7\n")
    (tmp_path / "results.jsonl").write_bytes((Path(__file__).parent / "cli" / "tune_results_v1.jsonl").read_bytes())
    command = ["tune", str(tmp_path / "quiz.csv"), "--out", str(tmp_path), "--upstream", upstream.url, "--model", MODEL]
    upstream.calls.clear()

    main([*command, "--max-tokens", "100", "--budgets", "16,32", "--margins", "6", "--message", "so then", "--json"])

    right = {row["setting"]: row["right"] for row in json.loads(capsys.readouterr().out)["scores"]}
    released = {"no budget": 2, "answer reserve": 2, "margin 6": 2, "budget 32": 2, 'budget 32, "so then"': 2}
    released |= {"budget 16": 1, 'budget 16, "so then"': 1, "thinking off": 1}
    assert (released.items() <= right.items(), upstream.calls) == (True, [])
