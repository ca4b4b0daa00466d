"""The plug-in's contract with SGLang's tokenizer manager and scheduler."""

import gc
import weakref
from math import inf
from types import SimpleNamespace

import pytest
import torch

from thinkcap import BudgetError
from thinkcap.engines.sglang.admission import TICKET

from support.batches import device_for
from support.cases import ANSWER, ENDLESS, cut
from support.fakes.sglang import installed, server, stand_in
from support.plugins import rambler
from support.script import Script, run_on
from support.shared import real_tokenizer
from support.toy import encode, prompt_ids, toy_tokenizer


@pytest.fixture
def tokenizer():
    return toy_tokenizer("pre_opened")


@pytest.fixture
def sglang(tokenizer):
    with server(tokenizer) as sglang:
        yield sglang


@pytest.fixture
def admit(tokenizer):
    def admit(sglang, budget=None, max_tokens=200):
        fields = {"thinking_budget": budget}
        return sglang.admit(prompt_ids(tokenizer), rambler(tokenizer), max_tokens, custom_params=fields)

    return admit


def ticket(tokenized):
    return tokenized.sampling_params.custom_params[TICKET]


def test_qwen3_6_in_a_long_agent_conversation_with_drafts():
    tokenizer = real_tokenizer("qwen3_6")
    turn = [
        {"role": "user", "content": "Why is <think> in the log?"},
        {"role": "assistant", "reasoning_content": "Look.", "content": "It is a tag."},
    ]
    prompt, script = prompt_ids(tokenizer, turn * 12 + turn[:1]), rambler(tokenizer)
    with server(tokenizer, drafts=3) as sglang:
        sglang.admit(prompt, script, 60, custom_params={"thinking_budget": 9})
        sglang.run()
    assert script.text == cut(9)


@pytest.mark.parametrize("drafts", [0, 1, 4])
def test_neighbours_keep_their_own_budgets(tokenizer, admit, drafts):
    with server(tokenizer, drafts) as sglang:
        requests = [admit(sglang, 3), admit(sglang, 3), admit(sglang, None, 20), admit(sglang, 8)]
        sglang.run()
    assert [request.script.text for request in requests] == [cut(3), cut(3), run_on(20), cut(8)]


def test_a_grammar_gets_the_token_after_the_end_marker(sglang, admit, tokenizer):
    request, (end, digits) = admit(sglang, 2), encode(tokenizer, ["</think>", "42"])
    request.grammar = object()

    def grammar(logits):
        if request.script.output[-1:] == [end]:
            logits[:] = -inf
            logits[:, digits] = 0

    while sglang.requests:
        sglang.step(grammar)
    assert request.script.text == f"{run_on(2)}\n</think>{ANSWER}"


def test_a_padding_row_does_not_speak_for_the_root(sglang, admit, tokenizer):
    request, (end, eos, blank) = admit(sglang, 50), encode(tokenizer, "</think><|im_end|>\n\n")
    logits = torch.zeros(3, len(tokenizer))
    logits[0, eos] = 9
    rows = [{**request.params, "__uncommitted_output_ids__": path} for path in ([], [], [end])]
    assert sglang.load_processor("thinkcap")()(logits, rows).argmax(1)[[0, 2]].tolist() == [end, blank]


def test_a_finished_request_leaves_nothing_behind(sglang, admit):
    request = weakref.ref(admit(sglang, 2))
    sglang.run()
    gc.collect()
    assert request() is None


def test_a_retraction_that_drops_the_output_starts_afresh(sglang, admit, tokenizer):
    request = admit(sglang, 4)
    for _ in range(6):
        sglang.step()
    request.script, request.pending, request.output_ids = rambler(tokenizer), [], request.output_ids[:0]
    sglang.run()
    assert request.script.text == cut(4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_step_reads_nothing_back_even_at_an_end_marker_or_a_sentence_end(sglang, tokenizer, dtype):
    fields = {"thinking_budget": 9, "confidence_margin": 2}
    request = sglang.admit(prompt_ids(tokenizer), rambler(tokenizer), custom_params=fields)
    paths = [[], encode(tokenizer, "."), encode(tokenizer, ".</think>")]
    rows = [{**request.params, "__uncommitted_output_ids__": path} for path in paths]
    logits = torch.zeros(len(rows), len(tokenizer), dtype=dtype, device="meta")
    assert sglang.load_processor("thinkcap")()(logits, rows) is logits  # A read of a meta tensor would raise.


@pytest.mark.parametrize("backend", ["numba", "torch", "triton"])
def test_every_backend_follows_trees_of_drafts(tokenizer, admit, backend):
    stops_early = Script(tokenizer, f" so we<|im_end|>{ENDLESS}", ANSWER)
    with server(tokenizer, drafts=3, device=device_for(backend), backend=backend) as sglang:
        sglang.admit(prompt_ids(tokenizer), stops_early, custom_params={"thinking_budget": 50})
        sglang.step()
        requests = [admit(sglang, budget) for budget in (3, 2, 6, 1)]  # The cells grow while some are in use.
        sglang.run()
    assert stops_early.text == f" so we</think>\n\n{ANSWER}"
    assert [request.script.text for request in requests] == [cut(3), cut(2), cut(6), cut(1)]


def test_tokens_that_no_row_was_shown_are_read_from_the_request(sglang, admit, tokenizer):
    request = admit(sglang, 6)
    sglang.step()
    for token in encode(tokenizer, run_on(4))[1:]:
        request.script.accept(token)
        request.pending.append(token)
    sglang.run()
    assert request.script.text == cut(6)


def test_finished_requests_give_their_cells_back(sglang, admit):
    processor, sizes = sglang.load_processor("thinkcap")(), []
    for _ in range(6):
        admit(sglang, 3)
        sglang.run()
        sizes.append(len(processor._batch._cells))
    assert sizes[-1] == sizes[0]


def test_a_prefill_server_that_grants_one_token_does_not_close_the_thought(sglang, admit):
    request = admit(sglang, 9)
    request.sampling_params.max_new_tokens = 1
    sglang.run()
    assert request.script.text == run_on(1)


def test_the_answer_has_room_in_what_the_scheduler_grants(sglang, admit):
    request = admit(sglang, -1)
    request.sampling_params.max_new_tokens = 40
    sglang.run()
    assert request.script.text == cut(25)


def test_the_default_passes_over_health_checks(tokenizer, admit):
    with server(tokenizer, budget=2) as sglang:
        requests = [admit(sglang), admit(sglang, max_tokens=1)]
        sglang.run()
    assert [request.script.text for request in requests] == [cut(2), run_on(1)]


@pytest.mark.parametrize(
    "body",
    [
        {"thinking_budget": 3},
        {"thinking_budget ": 3, "max_thinking_tokens": None},
        {"extra_body": {"thinking_budget": 3}},
        {"extra_body": {"custom_params": {"thinking_budget": 3}}},
        {" custom_params": {"thinking_budget ": 3}, "thinking_budget": 3},
        {"chat_template_kwargs": {"thinking_budget": 3}},
    ],
)
def test_a_misplaced_budget_is_honoured(sglang, body):
    (tokenized,) = sglang.tokenize([1], body=body)
    assert ticket(tokenized)["budget"] == 3


def test_the_native_cap_is_not_shown_the_budget_but_other_fields_stay(sglang):
    (tokenized,) = sglang.tokenize([1], {"custom_params": {"thinking_budget": 3, "tenant": "a"}})
    assert tokenized.sampling_params.custom_params.keys() == {"tenant", TICKET}


def test_each_prompt_of_a_batch_may_have_its_own_budget(sglang):
    batch = sglang.tokenize([1], [{"custom_params": {"thinking_budget": 3}}, {}], body={"thinking_budget": 5})
    assert [ticket(tokenized)["budget"] for tokenized in batch] == [3, 5]


@pytest.mark.parametrize(
    ("body", "offered"),
    [({"tools": [{}]}, True), ({"tools": []}, False), ({"tools": [{}], "tool_choice": "none"}, False)],
)
def test_tools_are_inferred_from_the_request(sglang, body, offered):
    (tokenized,) = sglang.tokenize([1], body={"thinking_budget": 3, **body})
    assert ticket(tokenized)["tools"] is offered


@pytest.mark.parametrize(
    ("request_", "says"),
    [
        ({"body": {"thinking_budget": "many"}}, "must be a whole number"),
        ({"body": {"thinking_token_budget": 3}}, "did you mean 'thinking_budget'"),
        ({"body": {"extra_body": {"max_thinking_tokens": 3}}}, "did you mean 'thinking_budget'"),
        ({"body": {"thinking_budget": 3, "custom_params": {"thinking_budget": 4}}}, "given twice"),
        ({"body": {"thinking_budget": 3}, "sampling_params": {"max_new_tokens": 4}}, "raise max_tokens"),
        ({"body": {"thinking_budget": 3}, "sampling_params": {"beam_width": 2}}, "drop beam_width"),
        ({"body": {"thinking_budget": 3}, "sampling_params": {"custom_params": [1]}}, "must be an object"),
        ({"body": {"thinking_budget": 3}, "return_sampling_mask": True}, "drop return_sampling_mask"),
        ({"custom_logit_processor": '{"callable": "00"}'}, "no pickled"),
        ({"custom_logit_processor": [None, "thinkcap"]}, "no pickled"),
    ],
)
def test_a_refusal_is_a_value_error_that_names_thinkcap(sglang, request_, says):
    with pytest.raises(ValueError, match=f"^thinkcap: .*{says}"):
        sglang.tokenize([1], **request_)


def test_the_scheduler_unpickles_nothing(sglang):
    assert sglang.load_processor('{"callable": "00"}')() is sglang.load_processor("thinkcap")()


@pytest.mark.parametrize("plugins", ["", "other,thinkcap2"])
def test_a_server_that_did_not_ask_is_not_changed(tokenizer, plugins):
    modules = stand_in(tokenizer)
    manager = modules["sglang.srt.managers.tokenizer_manager"].TokenizerManager
    before = dict(vars(manager))
    with installed(modules, plugins, budget=5):
        assert vars(manager) == before


@pytest.mark.parametrize(
    ("scheduler", "says"),
    [(SimpleNamespace(), "has no"), (SimpleNamespace(init_tokenizer=lambda self, role: None), "other arguments")],
)
def test_a_hook_that_cannot_take_ends_the_process(tokenizer, scheduler, says):
    modules = stand_in(tokenizer)
    modules["sglang.srt.managers.scheduler"].Scheduler = scheduler
    with pytest.raises(SystemExit, match=says), installed(modules):
        pass


def test_start_up_fails_without_the_flag(tokenizer):
    with pytest.raises(BudgetError, match="add --enable-custom-logit-processor"), server(tokenizer, flag=False):
        pass
