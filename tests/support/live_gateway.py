"""What the gateway must do in front of any real server. A test file gives the server's `url` and subclasses these."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import openai
import pytest

from thinkcap.chat.continuation import with_notes
from thinkcap.cli import main

from .gateway import add_up, eventually, gateway
from .pictures import asking, picture
from .savings import check_penalty_and_prefix
from .served import STORY, tokenizer
from .servers import CONTEXT_TOKENS, MODEL_NAME, fetch

GREEDY = {"temperature": 0, "thinking_window": 0}
SCHEMA = {
    "type": "object",
    "properties": {"animal": {"enum": ["cat", "dog"]}},
    "required": ["animal"],
    "additionalProperties": False,
}
OPENING = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n"
COUNTING = OPENING.format("Count to 1000.") + "1, 2, 3, 4, 5, 6, 7, 8,"  # The model never ends this.


def count(text):
    return len(tokenizer().encode(text, add_special_tokens=False))


def metric(url, name):
    """The sum of a Prometheus metric over its labels."""
    values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", fetch(f"{url}/metrics")[1], re.MULTILINE)
    assert values, f"no metric {name}"
    return sum(map(float, values))


def direct(url, messages=STORY, **fields):
    """The server's own reply to a chat."""
    status, text = fetch(f"{url}/v1/chat/completions", {"model": MODEL_NAME, "messages": messages} | fields)
    assert status == 200, text
    return json.loads(text)


def gateway_before_server(*urls, **settings):
    for url in urls:
        fetch(f"{url}/v1/models")  # Raises if the server has died, for which the gateway would wait without end.
    return gateway(upstream=[*urls], **{"model_name": MODEL_NAME, **settings})


def readiness(running):
    """The status of `/ready`, and what it says of each upstream."""
    reply = running.send("/ready")
    return reply.status, json.loads(reply.text)["upstreams"]


def chat_at_once(running, clients, **fields):
    with ThreadPoolExecutor(clients) as threads:
        return list(threads.map(lambda _: running.chat(STORY, **fields, **GREEDY), range(clients)))


def check(capsys, url):
    capsys.readouterr()
    main(["check", url, "--json"])
    return json.loads(capsys.readouterr().out)


def fields_that_are(verdict, result):
    return tuple(field for field, found in result["fields"].items() if found == verdict)


class Cutting:
    """What every server is held to. Routers and older builds run this much, and the rest run on what is behind them."""

    mode = "steer"

    @pytest.fixture(scope="class")
    @classmethod
    def running(cls, url):
        with gateway_before_server(url, mode=cls.mode) as running:
            yield running

    def test_the_thought_is_the_servers_own_up_to_the_budget(self, url, running):
        on = {"enable_thinking": True}  # mlx_lm.server turns it off for a model with no tokens for its markers.
        own = direct(url, model=running.model, max_tokens=12, temperature=0, chat_template_kwargs=on)
        reply = running.chat(STORY, thinking_budget=8, max_tokens=24, **GREEDY)
        message, own_message = reply.choices[0].message, own["choices"][0]["message"]
        own_thought = own_message.get("reasoning_content") or own_message.get("reasoning") or own_message["content"]

        assert own_thought.strip().startswith(message.reasoning.strip())
        assert 6 <= count(message.reasoning.strip()) <= 8  # Newlines that come first may be counted.
        assert message.content.strip() and "</think>" not in message.reasoning + message.content
        assert {"budget": 8, "closed_by": "budget", "mode": self.mode}.items() <= reply.thinkcap.items()
        assert reply.usage.prompt_tokens == own["usage"]["prompt_tokens"]
        assert 6 <= reply.usage.completion_tokens_details.reasoning_tokens <= 8 < reply.usage.completion_tokens <= 24

    def test_streamed_and_whole_agree(self, running):
        fields = {"thinking_budget": 5, "max_tokens": 20, **GREEDY}
        whole = running.chat(STORY, **fields)
        chunks = list(running.chat(STORY, stream=True, stream_options={"include_usage": True}, **fields))
        [choice] = whole.choices
        assert add_up(chunks) == (choice.message.reasoning, choice.message.content, choice.finish_reason)
        assert (chunks[-1].usage, chunks[-1].thinkcap) == (whole.usage, whole.thinkcap)

    def test_the_answer_has_room_with_no_budget(self, running):
        reply = running.chat(STORY, max_tokens=24, **GREEDY)
        assert (reply.thinkcap["closed_by"], bool(reply.choices[0].message.content.strip())) == ("answer_reserve", True)

    def test_off_uses_the_templates_switch(self, running):
        reply = running.chat(STORY, reasoning_effort="none", max_tokens=6, temperature=0)
        assert (reply.choices[0].message.reasoning, bool(reply.choices[0].message.content)) == (None, True)


class _Either(Cutting):
    seed: ClassVar = {"seed": 1}
    refused: ClassVar = {"temperature": "warm"}

    def test_a_stop_string_holds_in_the_answer_only(self, running):
        fields = {"thinking_budget": 8, "max_tokens": 28, **GREEDY}
        free = running.chat(STORY, **fields).choices[0].message
        stops = [max(free.reasoning.split(), key=len), free.content.strip()[5:8]]
        [stopped] = running.chat(STORY, stop=stops, **fields).choices
        before_a_stop = re.split("|".join(map(re.escape, stops)), free.content)[0]
        assert (stopped.message.reasoning, stopped.message.content) == (free.reasoning, before_a_stop)
        assert stopped.finish_reason == "stop"

    def test_each_sampled_choice_keeps_the_budget(self, running):
        reply = running.chat(STORY, n=2, temperature=1, thinking_budget=6, max_tokens=20, **self.seed)
        assert [choice.index for choice in reply.choices] == [0, 1]
        assert all(0 < choice.thinkcap["reasoning_tokens"] <= 6 for choice in reply.choices)
        assert reply.choices[0].message != reply.choices[1].message

    def test_the_servers_refusal_reaches_the_client(self, running):
        with pytest.raises(openai.APIStatusError, match="the upstream answered"):
            running.chat(STORY, thinking_budget=4, max_tokens=20, **self.refused)


class Delegating(_Either):
    mode = "delegate"


class DelegatingToThePlugin:
    """For a server with thinkcap's plug-in and no reasoning parser."""

    def test_the_plugin_cuts_and_the_gateway_splits(self, url):
        with gateway_before_server(url, mode="delegate") as running:
            whole = running.chat(STORY, thinking_budget=8, max_tokens=24, **GREEDY)
            chunks = list(running.chat(STORY, stream=True, thinking_budget=8, max_tokens=24, **GREEDY))
        [choice] = whole.choices
        assert 7 <= count(choice.message.reasoning) <= 8  # The server's default is less.
        assert choice.message.content.strip() and "think>" not in choice.message.reasoning + choice.message.content
        assert (whole.thinkcap["mode"], whole.thinkcap["closed_by"]) == ("delegate", "budget")
        assert add_up(chunks) == (choice.message.reasoning, choice.message.content, choice.finish_reason)


class Steering(_Either):
    names_the_eos = True
    prefill = "<think>\nOnce upon a time"

    def generating(self, url):
        """How many requests the server is working on."""
        raise NotImplementedError

    def generated(self, url):
        """How many tokens the server has made since it started."""
        raise NotImplementedError

    def complete(self, running, prompt, stream=False, **fields):
        return running.client.completions.create(model=MODEL_NAME, prompt=prompt, stream=stream, extra_body=fields)

    def test_the_options_that_save_tokens(self, url):
        check_penalty_and_prefix(url)

    def test_a_schema_holds_for_the_answer_only(self, running):
        wanted = {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}}
        reply = running.chat(STORY, thinking_budget=6, max_tokens=60, response_format=wanted, **GREEDY)
        [choice] = reply.choices
        assert (reply.thinkcap["reasoning_tokens"], choice.finish_reason) == (6, "stop")
        assert "{" not in choice.message.reasoning
        assert json.loads(choice.message.content)["animal"] in ("cat", "dog")

    def test_an_eos_in_the_thought_leads_to_an_answer(self, running):
        reply = running.chat([{"role": "user", "content": "How many legs?"}], max_tokens=60, **GREEDY)
        [choice] = reply.choices
        assert (reply.thinkcap["closed_by"], choice.finish_reason) == ("eos", "stop")
        assert choice.message.content.strip() and "<|" not in choice.message.reasoning + choice.message.content
        assert reply.thinkcap["eos_token_id"] == (tokenizer().eos_token_id if self.names_the_eos else None)

    @pytest.mark.parametrize("more", [6, 7])
    def test_a_cut_breaks_no_character(self, running, more):
        prefill = "兔" * 4  # Each is several tokens, and they count against the budget.
        fields = {"thinking_budget": count(prefill) + more, "max_tokens": 26, "answer_tokens": 2, **GREEDY}
        chunks = list(self.complete(running, OPENING.format(prefill * 6) + prefill, stream=True, **fields))
        thought = "".join(getattr(chunk.choices[0], "reasoning", "") for chunk in chunks)
        assert set(thought) == {"兔"} and more - 3 <= count(thought) <= more
        assert chunks[-1].thinkcap["reasoning_tokens"] == count(prefill + thought)

    def test_confidence_is_read_from_the_servers_logprobs(self, running):
        prompt = OPENING.format("Write a web page.") + "<div>\n<p>\nThe cat"  # A closing tag begins as the marker does.
        reply = self.complete(running, prompt, confidence_margin=20, max_tokens=60, stop=" ", **GREEDY)
        assert reply.thinkcap["closed_by"] == "confidence"

    def test_a_prefilled_thought_is_continued_and_counted(self, running):
        messages = [*STORY, {"role": "assistant", "content": self.prefill}]
        goes_on = {"continue_final_message": True, "add_generation_prompt": False}
        reply = running.chat(messages, thinking_budget=8, max_tokens=24, **goes_on, **GREEDY)
        assert (reply.thinkcap["reasoning_tokens"], count(" " + reply.choices[0].message.reasoning.strip())) == (8, 4)

    def test_the_context_bounds_max_tokens(self, running):
        filler = "So be it. " * ((CONTEXT_TOKENS - 40 - count(COUNTING)) // 4)
        reply = self.complete(running, filler + COUNTING, thinking_budget=500, max_tokens=900, **GREEDY)
        assert (reply.thinkcap["closed_by"], bool(reply.choices[0].text)) == ("answer_reserve", True)
        assert reply.usage.total_tokens <= CONTEXT_TOKENS

    def test_a_client_that_leaves_stops_the_server(self, url, running):
        before = self.generated(url)
        with self.complete(running, COUNTING, stream=True, thinking_budget=700, max_tokens=950, **GREEDY) as stream:
            assert all(next(stream).choices[0].reasoning for _ in range(3))
        eventually(lambda: running.gateway.open_requests == 0 and self.generating(url) == 0, seconds=120)
        assert self.generated(url) - before < 300


class Checking:
    """It takes over a thousand tokens, which is too many for vLLM under Triton's interpreter."""

    honours: tuple[str, ...]

    def test_the_check_fails_before_the_gateway_and_passes_behind_it(self, url, capsys):
        with gateway_before_server(url) as running:
            before, after = check(capsys, url), check(capsys, running.url)
        assert (before["verdict"], before["cure"]) == ("fail", f"thinkcap serve --upstream {url}"), before
        assert fields_that_are("honoured", before) == self.honours
        assert before["promises"]["answer_room"]["verdict"] == "broken"
        assert (after["verdict"], after["server"]) == ("pass", "thinkcap"), after


class CuttingOnTheChatRoute:
    """`chat` and `reask`, on a server with a reasoning parser."""

    def cut(self, url, mode):
        """The reply, whole and streamed alike, whose thought is the server's own up to the budget."""
        fields = {"thinking_budget": 6, "max_tokens": 20, "answer_tokens": 4, **GREEDY}
        with gateway_before_server(url, mode=mode) as running:
            reply, chunks = running.chat(STORY, **fields), list(running.chat(STORY, stream=True, **fields))
        [choice], own = reply.choices, direct(url, max_tokens=8, temperature=0)["choices"][0]["message"]
        assert {"mode": mode, "budget": 6, "closed_by": "budget"}.items() <= reply.thinkcap.items()
        assert count(choice.message.reasoning) == reply.usage.completion_tokens_details.reasoning_tokens == 6
        assert add_up(chunks) == (choice.message.reasoning, choice.message.content, choice.finish_reason)
        own_thought = own.get("reasoning_content") or own.get("reasoning") or own["content"]
        assert own_thought.strip().startswith(choice.message.reasoning.strip())
        return choice.message

    def goes_on(self, url, prompt):
        body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": 14, "temperature": 0}
        return json.loads(fetch(f"{url}/v1/completions", body)[1])["choices"][0]["text"].strip()

    def test_chat_answers_as_the_model_does_after_that_thought(self, url):
        message = self.cut(url, "chat")
        prompt = OPENING.format(STORY[0]["content"]) + message.reasoning.strip() + "\n</think>\n\n"
        assert message.content.strip() == self.goes_on(url, prompt)

    def test_reask_answers_as_the_model_does_with_that_thought_as_notes(self, url):
        message = self.cut(url, "reask")
        [asked] = with_notes(STORY, message.reasoning, "", thinks=False)
        assert message.content.strip() == self.goes_on(url, OPENING.format(asked["content"]) + "\n</think>\n\n")


def cut_about_an_image(running, preamble=""):
    """For a server that takes images only on its chat route, and runs `pictures.seer_folder`."""
    messages = asking(f"{preamble}Describe this image in detail.", picture("red"))
    reply = running.chat(messages, thinking_budget=6, max_tokens=32, **GREEDY)
    report, message = reply.thinkcap, reply.choices[0].message
    assert (report["closed_by"], report["reasoning_tokens"]) == ("budget", 6)
    assert "red" in message.content and "red" not in message.reasoning
    return report["mode"]
