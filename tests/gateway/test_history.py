"""Earlier turns and efforts, as the model's template gets them."""

from dataclasses import replace
from functools import cache

import pytest

from thinkcap.chat import form
from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.history import fit_history
from thinkcap.chat.request import EFFORTS, Request, Thinking
from thinkcap.core import Vocabulary
from thinkcap.formats.detect import ModelFiles, detect
from thinkcap.models.efforts import effort_names, effort_of, find_effort_scales, find_efforts
from thinkcap.models.model import Model
from thinkcap.models.template_limits import TemplateLimits, find_template_limits
from thinkcap.session.plan import make_plan
from thinkcap.tools.samples import Samples
from thinkcap.upstreams.local_prompt import render

from support.shared import FOLDER, shared_path
from support.standin import KINDS
from support.tool_loop import TOOLS, hermes

TEMPLATES = sorted(path.stem for path in FOLDER.glob("models/templates/*.jinja")) or ["none"]
NO_CALLS = {"granite_3_3", "kimi_k2_thinking", "olmo3_think", "phi4_mini_reasoning", "plain_phi3_5", "plain_smollm2"}
NO_CALLS |= {"deepseek_r1_distill"}


def call(key, city):
    return {"id": key, "type": "function", "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'}}


AGENTS_HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "RuleOne"}]},
    {"role": "developer", "content": "RuleTwo"},
    {"role": "user", "content": "Surroundings"},
    {"role": "user", "content": [{"type": "text", "text": "FirstTask"}]},
    {"role": "assistant", "content": "FirstAnswer"},
    {"role": "system", "content": "LateRule"},
    {"role": "user", "content": "SecondTask"},
    {
        "role": "assistant",
        "content": "Preamble",
        "reasoning": "Pondering",
        "tool_calls": [call("call00001", "Paris"), call("call00002", "Oslo")],
    },
    {"role": "tool", "tool_call_id": "call00001", "content": "Warmth"},
    {"role": "tool", "tool_call_id": "call00002", "content": [{"type": "text", "text": "Frost"}]},
]


@cache
def real_model(name):
    """Its table is built only if it is asked for, since rendering does not need it."""
    source = shared_path(f"models/templates/{name}.jinja").read_text()
    vocabulary = Vocabulary([bytes([each]) for each in range(256)], {})
    detected = detect(ModelFiles(name, vocabulary, source, {"bos_token": "<s>", "eos_token": "</s>"}))
    template_limits = find_template_limits(detected.template, Samples(detected.template))
    detected = replace(detected, lazy=True)
    efforts, scales = find_efforts(detected.template), find_effort_scales(detected.template)
    return Model(name, detected, None, True, efforts, template_limits, scales)


def prompt_sent(running, messages):
    running.chat(messages, tools=TOOLS, thinking_budget=2)
    prompt = running.upstream.calls[0][1]["prompt"]
    return prompt if isinstance(prompt, str) else running.upstream.tokenizer.decode(prompt)


@pytest.mark.parametrize(
    "spelling",
    [
        *({name: "we count"} for name in ("reasoning_content", "reasoning", "thinking", "reasoning_text")),
        {"reasoning_details": [{"type": "reasoning.text", "text": "we count"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "we count", "signature": ""}]},
        {"content": [{"type": "thinking", "thinking": "we count"}, {"type": "text", "text": "42"}]},
    ],
    ids=lambda spelling: next(iter(spelling)),
)
@pytest.mark.parametrize("layout", ["pre_opened", "channels", "quoted_calls"])  # Each reads another name.
def test_an_earlier_thought_reaches_the_template_under_any_name(before, layout, spelling):
    turns = [AGENTS_HISTORY[2], {"role": "assistant", "content": "42", **spelling}, AGENTS_HISTORY[2]]
    prompt = prompt_sent(before("vllm", layout), turns)
    assert prompt.count("we count") == prompt.count("42") == 1


@pytest.mark.parametrize("kind", KINDS)
def test_calls_and_results_reach_each_upstream(before, kind):
    prompt = prompt_sent(before(kind), AGENTS_HISTORY)
    turn = f"<think>\nPondering\n</think>\n\nPreamble{hermes('weather', city='Paris')}{hermes('weather', city='Oslo')}"
    assert f"{turn}<|im_end|>\n<|im_start|>tool\nWarmth<|im_end|>\n<|im_start|>tool\nFrost" in prompt


def test_calls_are_written_out_for_a_template_that_renders_none(before):
    calls = f"Preamble\n{hermes('weather', city='Paris')}\n{hermes('weather', city='Oslo')}<|im_end|>"
    assert calls in prompt_sent(before("vllm", "taught_calls"), AGENTS_HISTORY)


def test_parallel_calls_take_turns_where_a_turn_holds_one(before):
    prompt = prompt_sent(before("vllm", "channels"), [*AGENTS_HISTORY[:-2], *AGENTS_HISTORY[:-3:-1]])
    words = ["Pondering", "Oslo", "Frost", "Paris", "Warmth"]
    assert sorted(words, key=prompt.index) == words


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in NO_CALLS])
def test_no_real_template_drops_or_refuses_an_agents_history(name):
    model = real_model(name)
    template, messages = model.format.template, fit_history(AGENTS_HISTORY, model.template_limits)
    prompt = render(model, Request(name, Thinking(), messages, tools=TOOLS, template_options=dict(template.switch.on)))
    keeps_thought = template.thought_shape and name != "apriel_1_6"  # That one keeps only the last message's.
    words = ["RuleOne", "RuleTwo", "Surroundings", "FirstTask", "FirstAnswer", "LateRule", "SecondTask"]
    words += ["Paris", "Oslo", "Warmth", "Frost", *(["Pondering"] if keeps_thought else [])]
    assert [word for word in words if word not in prompt] == []


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in NO_CALLS - {"olmo3_think"}])
@pytest.mark.parametrize("kept", [(0, 7, 8, 9), (7, 8, 9), (0, 8, 9), (0, 4, 6, 7, 8, 9)], ids=str)
def test_no_real_template_refuses_what_compaction_leaves(name, kept):
    model = real_model(name)
    messages = fit_history([AGENTS_HISTORY[place] for place in kept], model.template_limits)
    prompt = render(model, Request(name, Thinking(), messages, tools=TOOLS))
    assert [word for word in ("Warmth", "Frost") if word not in prompt] == []


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_real_template_refuses_a_system_message_alone(name):
    model = real_model(name)
    messages = fit_history(AGENTS_HISTORY[:1], model.template_limits)
    assert "RuleOne" in render(model, Request(name, Thinking(), messages))


def test_a_user_is_made_up_only_where_the_template_needs_one():
    def roles(name, *places):
        fitted = fit_history([AGENTS_HISTORY[place] for place in places], real_model(name).template_limits)
        return [message["role"] for message in fitted]

    assert roles("qwen3_6", 0, 7, 8) == ["system", "user", "assistant", "tool"]
    assert roles("nemotron_nano_v2", 0, 7, 8) == roles("qwen3", 0, 7, 8) == ["system", "assistant", "tool"]
    assert roles("qwen3_6", 0, 4, 6) == ["system", "assistant", "user"]


def test_the_strictest_template_keeps_every_image():
    images = [form.image_part(f"data:image/png;base64,{number}") for number in range(len(AGENTS_HISTORY) + 1)]
    history = [AGENTS_HISTORY[-1], *AGENTS_HISTORY]
    messages = [each | {"content": [form.text_part("See"), image]} for each, image in zip(history, images, strict=True)]
    refused = ("later_system", "repeated_user", "lone_results", "parallel_calls", "text_beside_call")
    fitted = fit_history(messages, TemplateLimits(**dict.fromkeys(refused, False)))
    assert [part for message in fitted for part in message["content"] if part["type"] != "text"] == images


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_effort_becomes_one_that_the_template_takes(name):
    model = real_model(name)
    template = model.format.template
    for level in filter(None, map(model.nearest_effort, EFFORTS)):
        prompt = template.sample(**{**template.switch.on, **dict.fromkeys(effort_names(template), level)})
        assert prompt
        assert not template.switch.off or prompt != template.sample(**template.switch.off)


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("gpt_oss", ["low", "low", "medium", "high", "high", "high"]),
        ("hunyuan_hy3", ["low", "low", "high", "high", "high", "high"]),
        ("mistral_medium_3_5", ["high"] * 6),
        ("deepseek_v4", [None, None, None, None, "max", "max"]),  # Its usual effort has no name.
        ("solar_open", ["high"] * 6),  # Its "low" turns thinking off.
        ("qwen3", [None] * 6),
    ],
)
def test_the_nearest_effort(name, levels):
    assert [*map(real_model(name).nearest_effort, EFFORTS)] == levels


def numbered(number, level=None):
    return Thinking(effort=level or effort_of(number), variables={"reasoning_effort": number})


@pytest.mark.parametrize(
    ("name", "thinking", "given", "expected"),
    [
        ("deepseek_v4_1", numbered(30), {}, {"reasoning_effort": 30}),
        ("deepseek_v4_1", numbered(0.3), {}, {"reasoning_effort": "low"}),
        ("deepseek_v4_1", numbered(30, "max"), {}, {"reasoning_effort": "max"}),  # As from the model's name.
        ("inkling", numbered(0.5), {}, {"reasoning_effort": 0.5}),
        ("inkling", numbered(100), {}, {"reasoning_effort": "max"}),
        ("inkling", Thinking({"budget": 9}), {"reasoning_effort": 0.5}, {"reasoning_effort": 0.5}),
        ("glm5_3", numbered(0.2), {}, {"reasoning_effort": "low"}),
        ("gpt_oss", numbered(1), {}, {"reasoning_effort": "low"}),
        ("kimi_k3", Thinking(effort="low"), {}, {"thinking_effort": "low"}),
        ("kimi_k3", Thinking(effort="low"), {"thinking_effort": "high"}, {"thinking_effort": "high"}),
        ("muse_glimmer", Thinking(effort="low"), {}, {"reasoning_strength": "low"}),
    ],
)
def test_an_effort_reaches_the_template_in_a_form_that_it_reads(name, thinking, given, expected):
    model = real_model(name)
    plan = make_plan(model, BudgetDefaults(), Request(name, thinking, AGENTS_HISTORY[2:3], template_options=given))
    assert plan.request.template_options == {**model.format.template.switch.on, **expected}


def test_long_runs_are_joined_and_paired_in_order():
    words, limits = [f"w{n}" for n in range(5000)], TemplateLimits(later_system=False, parallel_calls=False)
    messages = [{"role": "system", "content": word} for word in words] + AGENTS_HISTORY[2:3]
    for word in words:
        form.add_thought(messages, word)
        form.add_call(messages, word, "clock", "{}")
    system, _, *turns = fit_history(messages + [form.result(word, word) for word in reversed(words)], limits)
    assert (system["content"], turns[0]["reasoning_content"]) == ("\n\n".join(words), "\n".join(words))
    assert (
        [turn["tool_calls"][0]["id"] for turn in turns[::2]] == [turn["content"] for turn in turns[1::2]] == words[::-1]
    )
