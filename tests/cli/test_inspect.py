import io
import json
import sys

from thinkcap.cli import main

from support.gateway import stand_in
from support.hosts import DeepSeek, hosted
from support.toy import encode, toy_folder, toy_tokenizer


def test_reasoning_model(thinkcap):
    tokenizer = toy_tokenizer("tags")
    status, out, _ = thinkcap("inspect", toy_folder("tags"), "--json")
    assert status == 0
    assert json.loads(out) == {
        "reasoning": True,
        "source": "chat_template",
        "start": "<think>",
        "end": "</think>",
        "close": "\n</think>\n\n",
        "start_ids": encode(tokenizer, "<think>"),
        "end_ids": encode(tokenizer, "</think>"),
        "tool_openers": ["<tool_call>"],
        "turn_headers": ["<|im_start|>assistant"],
        "off_switch": {"enable_thinking": False},
        "eos_token_ids": encode(tokenizer, "<|im_end|><|endoftext|>"),
        "context_tokens": None,
    }


def test_a_servers_model(thinkcap):
    with stand_in("llamacpp") as server:
        facts = json.loads(thinkcap("inspect", server.url, "--json").out)
    assert {
        "server": "llama.cpp",
        "model": "toy",
        "steered_on": "token ids",
        "end": "</think>",
    }.items() <= facts.items()
    assert facts["context_tokens"] == server.context_tokens - 1


def test_plain_model_is_no_error(thinkcap):
    status, out, _ = thinkcap("inspect", toy_folder("plain"), "--json")
    assert (status, json.loads(out)["reasoning"]) == (0, False)
    assert "--start and --end" in thinkcap("inspect", toy_folder("plain")).out


def test_override(thinkcap):
    out = thinkcap("inspect", toy_folder("plain"), "--start", "<a>", "--end", "</a>").out
    assert 'source         "override"' in out


def test_output_is_utf_8_whatever_the_locale(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(piped := io.BytesIO(), "ascii", write_through=True))
    assert main(["inspect", str(toy_folder("plain")), "--json", "--start", "◁think▷", "--end", "◁/think▷"]) == 0
    assert json.loads(piped.getvalue())["start"] == "◁think▷"


def test_it_says_which_mode_a_server_gets_and_what_that_costs(thinkcap, monkeypatch):
    with hosted(host := DeepSeek()) as url:
        monkeypatch.setenv("THINKCAP_UPSTREAM", f"{url} http://127.0.0.1:1")
        facts = json.loads(thinkcap("inspect", "--model", host.model, "--json").out)
        checked = thinkcap("check", url, "--model", host.model).out
    assert (facts["mode"], facts["image_mode"], facts["reasoning"], facts["start"]) == ("chat", "chat", True, None)
    assert f"in chat mode: {facts['cost']}." in checked
