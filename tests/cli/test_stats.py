import json
import logging

import pytest

from support.cases import ENDLESS
from support.gateway import eventually, gateway_before


def line(tokens, closed_by, model="m", **others):
    facts = {"reasoning_tokens": tokens, "closed_by": closed_by, "finish_reason": "stop", "empty": False}
    return json.dumps({"status": 200, "model": model, **facts, **others})


@pytest.fixture
def log(tmp_path):
    lines = [
        '{"level": "info", "message": "listening"}',
        "\udcff not JSON {",
        *(line(tokens, "model") for tokens in range(1, 7)),
        f"gateway-1 | {line(7, 'eos')}",
        line(16, "budget", empty=True, other_choices=[json.loads(line(16, "budget", finish_reason="length"))]),
        line(0, "budget"),
        line(9, "loop"),
        json.dumps({"status": 502, "model": "m"}),
        json.dumps({"status": 404, "model": "typo"}),
        line(0, None, model="$\\x$ \x1b[2J兔"),
        line(5, "model")[:40],
    ]
    (path := tmp_path / "gateway.log").write_text("\r\n".join(lines), "utf-8", "surrogateescape")
    return path


def test_the_figures(thinkcap, log):
    models = json.loads(thinkcap("stats", log, "--json").out)
    assert len(models) == 2
    histogram = [tuple(row.values()) for row in models["m"].pop("histogram")]
    assert histogram == [(1, 1, 0), (2, 1, 0), (4, 2, 0), (8, 3, 0), (16, 0, 3)]
    assert models["m"] == {
        "requests": 11,
        "failed": 1,
        "answers": 11,
        "empty": 1,
        "out_of_tokens": 1,
        "thoughts": 10,
        "cut": 3,
        "reasoning_tokens": {"p50": 5, "p90": 16, "p99": 16, "max": 16},
        "answer_tokens": {"after_cut": {}, "after_own_close": {}},
        "closed_by": {"model": 6, "budget": 2, "eos": 1, "loop": 1},
    }


def test_answers_after_a_cut_stand_beside_the_others(thinkcap, tmp_path):
    ended = [(10, "model", 15), (20, "eos", 27), (8, "budget", 108), (8, "trial", 48), (0, "budget", 900), (9, None, 9)]
    lines = [line(thought, closed_by, completion_tokens=total) for thought, closed_by, total in ended]
    (path := tmp_path / "gateway.log").write_text("\n".join(lines))
    lengths = json.loads(thinkcap("stats", path, "--json").out)["m"]["answer_tokens"]
    assert {kind: (each["p50"], each["max"]) for kind, each in lengths.items()} == {
        "after_cut": (40, 100),
        "after_own_close": (5, 7),
    }
    assert "  answer     after cut: p50 40, p90 100, p99 100, max 100 tokens\n" in thinkcap("stats", path).out


def test_each_key_has_its_share(thinkcap, tmp_path):
    lines = [line(5, "model", key="a"), line(9, "budget", key="b"), line(7, "model", key="b"), line(3, "model")]
    (path := tmp_path / "gateway.log").write_text("\n".join(lines))
    keys = json.loads(thinkcap("stats", path, "--json").out)["m"]["keys"]
    assert {name: (each["requests"], each["cut"]) for name, each in keys.items()} == {"a": (1, 0), "b": (2, 1)}
    assert "  key        b: 2 requests, 0 failed, 1 of 2 thoughts cut\n" in thinkcap("stats", path).out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_damaged_lines_are_counted(thinkcap, tmp_path, encoding):
    good = line(5, "model")
    lines = [good, "", '{"level": "info"}', good[:40], good[:40] + good, line("many", "model"), "{}", "\0\0", good]
    (path := tmp_path / "gateway.log").write_text("\n".join(lines), encoding)
    _, out, err = thinkcap("stats", path, "--json")
    assert json.loads(out)["m"]["requests"] == 2
    assert err == "Damaged lines, which no figure counts: 5. The first is line 4.\n"


def test_it_is_drawn_and_a_models_name_stays_text(thinkcap, log, tmp_path):
    status, out, _ = thinkcap("stats", log, "--chart", tmp_path / "chart.png")
    assert (status, "\x1b" in out) == (0, False)
    assert "3 (30.0%) cut" in out
    assert f"16  {'░' * 40} 3" in out
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "cause"), [("missing.log", "No such file"), ("empty.log", "shows no answers")])
def test_a_useless_log_gets_one_line(thinkcap, tmp_path, name, cause):
    (tmp_path / "empty.log").touch()
    status, _, err = thinkcap("stats", tmp_path / name)
    assert (status != 0, err.count("\n"), cause in err) == (True, 1, True)


def test_it_reads_what_the_gateway_writes(thinkcap, tmp_path, caplog):
    caplog.set_level(logging.INFO, "thinkcap.requests")
    with gateway_before("vllm") as running:
        running.upstream.say(ENDLESS)
        running.chat(thinking_budget=5, n=2)
        eventually(lambda: caplog.messages)
    (path := tmp_path / "gateway.log").write_text("\n".join(caplog.messages))
    figures = json.loads(thinkcap("stats", path, "--json").out)["toy"]
    assert (figures["answers"], figures["cut"], figures["reasoning_tokens"]["max"]) == (2, 2, 5)
