"""The ONNX Runtime GenAI loop, by contract."""

import numpy as np
import pytest

from thinkcap import BudgetError
from thinkcap.engines.onnxruntime_genai import ThinkingBudget

from support.cases import ANSWER, CLOSE, ENDLESS, cut
from support.fakes import onnxruntime_genai as og
from support.fakes import scores_after
from support.script import Script, run_on
from support.toy import encode, prompt_ids, toy_folder, toy_tokenizer

TOKENIZER = toy_tokenizer("pre_opened")
PROMPT = prompt_ids(TOKENIZER)
FOLLOW_UP = encode(TOKENIZER, "\n") + prompt_ids(TOKENIZER, "And heads?")
IM_END, END_OF_TEXT, PAD = encode(TOKENIZER, ["<|im_end|>", "<|endoftext|>", "<|pad|>"])


class Session:
    """Each row's script starts again wherever a prompt ends."""

    def __init__(self, *wants, eos=(IM_END,), after_close=ANSWER, **search):
        self.scripts = [Script(TOKENIZER, each, after_close) for each in wants]
        self.model = og.Model(self._scores, eos, PAD)
        self.params = og.GeneratorParams(self.model, **{"batch_size": len(wants), **search})
        self.generator = og.Generator(self.model, self.params)

    def generate(self, input_ids=PROMPT, budget=5, max_tokens=200, **arguments):
        with og.library():
            cap = ThinkingBudget(toy_folder("pre_opened"), budget, model=self.model, max_tokens=max_tokens)
        return cap.generate(self.generator, self.params, input_ids, **arguments)

    @property
    def text(self):
        return TOKENIZER.decode(self.generator.get_sequence(0)[len(PROMPT) :])

    def _scores(self, row, tokens):
        start = max(at for at, token in enumerate(tokens) if token == PROMPT[-2]) + 2
        return scores_after(self.scripts[row], [token for token in tokens[start:] if token != PAD])


@pytest.mark.parametrize("ngram_size", [0, 2])
@pytest.mark.parametrize("eos", [(IM_END, END_OF_TEXT), (END_OF_TEXT, IM_END), (IM_END,)])
def test_the_next_turn_follows_the_chosen_eos_whatever_the_engine_lists(eos, ngram_size):
    session = Session(ENDLESS, eos=eos, after_close="42<|endoftext|>", ngram_size=ngram_size)
    (first,), (second,) = session.generate(), session.generate(FOLLOW_UP, budget=2)
    assert (first.content, first.report.eos_token_id, second.report.reasoning_tokens) == ("42", END_OF_TEXT, 2)
    assert session.text.startswith(f"{run_on(5)}{CLOSE}42<|endoftext|>{TOKENIZER.decode(FOLLOW_UP)}{run_on(2)}{CLOSE}")


def test_an_eos_that_the_caller_appends_is_not_doubled():
    session = Session(ENDLESS)
    session.generate()
    session.generate([IM_END, *FOLLOW_UP])
    assert session.text.startswith(cut(5) + TOKENIZER.decode(FOLLOW_UP))


@pytest.mark.parametrize("ngram_size", [0, 2])
def test_a_turn_that_ran_out_says_so_and_can_be_followed(ngram_size):
    session = Session(ENDLESS, after_close=ENDLESS, ngram_size=ngram_size)
    (first,) = session.generate(max_tokens=20)
    assert (first.finish_reason, first.report.eos_token_id) == ("length", None)
    assert session.generate(FOLLOW_UP, max_tokens=20) == [first]


def test_max_length_bounds_the_budget():
    (response,) = Session(ENDLESS, max_length=len(PROMPT) + 40).generate(budget=None, max_tokens=None)
    assert (response.report.budget, response.content) == (25, "42")


def test_speculation_is_interrupted_only_for_the_close():
    session = Session(ENDLESS, ngram_size=2)
    session.generate(budget=50)
    assert session.text + "<|im_end|>" == cut(50)
    assert session.generator.rewinds == len(encode(TOKENIZER, CLOSE))


@pytest.mark.parametrize("padded", [False, True])
def test_rows_have_their_own_prompts_and_budgets(padded):
    longer, pieces = prompt_ids(TOKENIZER, "How many legs and heads?"), []
    prompts = [PROMPT, longer, PROMPT]
    if padded:
        prompts = np.array([prompt + [PAD] * (len(longer) - len(prompt)) for prompt in prompts])
    session = Session(" so" + CLOSE + ANSWER, ENDLESS, ENDLESS)
    responses = session.generate(prompts, [3, 3, 9], on_text=lambda *piece: pieces.append(piece))
    reports = [(response.report.reasoning_tokens, response.report.closed_by) for response in responses]
    assert reports == [(1, "model"), (3, "budget"), (9, "budget")]
    for row, response in enumerate(responses):
        streamed = ["".join(piece[part] for piece in pieces if piece[0] == row) for part in (1, 2)]
        assert streamed == [response.reasoning, "42"] and response.report.eos_token_id == IM_END


@pytest.mark.parametrize(
    ("search", "arguments", "cure"),
    [
        ({"num_beams": 2}, {}, "num_beams=1"),
        ({"no_repeat_ngram_size": 3}, {}, "set it to 0"),
        ({"max_length": len(PROMPT)}, {}, "shorten the prompt"),
        ({"max_length": len(PROMPT) + 4}, {}, "shorten the prompt"),
        ({}, {"input_ids": [PROMPT, PROMPT]}, "batch_size=2"),
        ({}, {"input_ids": []}, "empty"),
        ({}, {"input_ids": "Why?"}, "encode the text"),
        ({}, {"budget": [1, 2]}, "one for each"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_model_runs(search, arguments, cure):
    session = Session(ENDLESS, **search)
    with pytest.raises(BudgetError, match=cure):
        session.generate(**arguments)
    assert session.generator.token_count() == 0


def test_a_batch_has_no_second_turn():
    session = Session(ENDLESS, ENDLESS)
    session.generate([PROMPT, PROMPT])
    with pytest.raises(BudgetError, match="new generator"):
        session.generate([FOLLOW_UP, FOLLOW_UP])
