"""What a scripted model wants to write, and the exact text that must come out."""

from dataclasses import dataclass, field

from .script import Script, run_on
from .toy import prompt_ids, toy_tokenizer

CLOSE = "\n</think>\n\n"
ANSWER = "42<|im_end|>"
ENDLESS = run_on()


@dataclass(frozen=True)
class Case:
    wants: str | list[str]
    gets: str | None = None  # None if nothing may change.
    budget: int | None = 5
    layout: str = "pre_opened"
    max_tokens: int = 200
    after_close: str = ANSWER
    end: str = "</think>"
    prompt: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    report: dict = field(default_factory=dict)

    def arguments(self):
        tokenizer = toy_tokenizer(self.layout)
        script = Script(tokenizer, self.wants, self.after_close, self.end)
        return tokenizer, prompt_ids(tokenizer, **self.prompt), script, self.budget, self.max_tokens

    @property
    def expected(self):
        return "".join(self.wants) if self.gets is None else self.gets


def cut(words):
    return run_on(words) + CLOSE + ANSWER


HISTORY = [
    {"role": "system", "content": "Call tools in <tool_call></tool_call>."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "so"},
    {"role": "user", "content": "How many legs?"},
]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
CHANNELS = {"layout": "channels", "end": "<|end|>", "after_close": "42<|return|>"}
CHANNEL_CALL = " to=functions.f<|channel|>commentary json<|message|>{}<|call|>"
LONG_ANSWER = run_on(30) + "<|im_end|>"
NAMES_MARKERS = "so <think> and `</think>`<|im_end|>"
PENALTY = {"hesitation_penalty": 6, "hesitation_words": ["add", "again"]}
PREFIX = {"answer_prefix": "so then"}

CASES = {
    "template_opens_the_block": Case(
        ENDLESS, cut(5), report={"budget": 5, "reasoning_tokens": 5, "forced_tokens": 3, "closed_by": "budget"}
    ),
    "prefilled_thought_counts": Case(ENDLESS, cut(2), prompt={"prefill": "so we add"}),
    "prefill_past_the_budget": Case(ENDLESS, cut(0), prompt={"prefill": run_on(9)}),
    "model_opens_the_block": Case("<think>\n" + ENDLESS, "<think>\n" + cut(5), layout="tags"),
    "markers_in_earlier_turns": Case(ENDLESS, cut(5), prompt={"messages": HISTORY}),
    "start_marker_in_user_text": Case(
        LONG_ANSWER, layout="tags", prompt={"messages": "Why <think> so?"}, report={"reasoning_tokens": 0}
    ),
    "start_marker_in_a_tool_result": Case(
        LONG_ANSWER, layout="tags", prompt={"messages": [*HISTORY, {"role": "tool", "content": "<think> so"}]}
    ),
    "prompt_already_closed": Case(LONG_ANSWER, prompt={"enable_thinking": False}, report={"reasoning_tokens": 0}),
    "half_written_marker_is_finished": Case(
        " so we add one</ so we add", " so we add one</think>\n\n" + ANSWER, layout="text_markers"
    ),
    "written_newline_is_not_repeated": Case(" so we add one\n so we add", " so we add one" + CLOSE + ANSWER),
    "marker_tokenised_another_way": Case(
        [" so", " </", "th", "ink", ">\n", LONG_ANSWER], budget=9, layout="text_markers", report={"closed_by": "model"}
    ),
    "spelled_marker_does_not_close": Case(["</", "think", ">", ENDLESS], "</think>" + cut(2)),
    "marker_quoted_in_the_answer": Case(" so" + CLOSE + "42 <think>" + LONG_ANSWER),
    "natural_close_gets_no_message": Case(
        " so we" + CLOSE + LONG_ANSWER,
        budget=20,
        options={"message": "so then"},
        report={"reasoning_tokens": 2, "forced_tokens": 0, "closed_by": "model"},
    ),
    "no_block_after_a_forced_close": Case(ENDLESS, cut(5), after_close="<think>" + ANSWER),
    "one_budget_for_all_blocks": Case(
        f" so we add{CLOSE}<think>\n{ENDLESS}", f" so we add{CLOSE}<think>\n{cut(2)}", report={"reasoning_tokens": 5}
    ),
    "repeated_start_is_an_ordinary_token": Case(" so<think> we<think>" + ENDLESS, " so<think> we<think>" + cut(1)),
    "message_is_within_the_budget": Case(
        ENDLESS,
        run_on(5) + "\nso then" + cut(0),
        budget=8,
        options={"message": "so then"},
        report={"reasoning_tokens": 8, "forced_tokens": 6},
    ),
    "message_over_half_is_left_out": Case(ENDLESS, cut(5), options={"message": "so then we"}),
    "no_made_up_turn": Case(ENDLESS, cut(5), after_close="<|im_start|>" + ANSWER),
    "no_second_end_marker": Case(ENDLESS, cut(5), after_close="</think>" + ANSWER),
    "character_is_never_cut": Case("兔兔兔兔兔兔", "兔兔" + cut(0), budget=8),
    "cut_lands_on_a_sentence_end": Case(run_on(36) + ". A" + ENDLESS, run_on(36) + "." + cut(0), budget=40),
    "early_sentence_end_is_passed": Case(run_on(35) + "." + ENDLESS, run_on(35) + "." + cut(4), budget=40),
    "window_0_cuts_exactly": Case(
        run_on(36) + "." + ENDLESS, run_on(36) + "." + cut(3), budget=40, options={"window": 0}
    ),
    "tool_call_ends_the_thought": Case(
        f" so<tool_call>{{{run_on(20)}}}</tool_call><|im_end|>",
        budget=30,
        options={"tools": True},
        report={"closed_by": "tool_call"},
    ),
    "call_with_no_tools_offered_is_thought": Case(" so<tool_call>{" + ENDLESS, " so<tool_call>{" + cut(2)),
    "marker_named_after_a_cut_is_text": Case(ENDLESS, run_on(5) + CLOSE + NAMES_MARKERS, after_close=NAMES_MARKERS),
    "start_marker_named_in_an_answer_is_text": Case(f"so <think>{LONG_ANSWER}", layout="tags"),
    "named_opener_is_thought": Case(" so<tool_call>" + ENDLESS, " so<tool_call>" + cut(3)),
    "drafted_call_is_thought": Case(
        " so<tool_call>{}</tool_call>" + ENDLESS,
        " so<tool_call>{}</tool_call>" + cut(4),
        budget=9,
        report={"reasoning_tokens": 9, "closed_by": "budget"},
    ),
    "channels_reach_the_answer": Case(ANALYSIS + ENDLESS, f"{ANALYSIS}{run_on(5)}{FINAL}42<|return|>", **CHANNELS),
    "tools_keep_their_channel_open": Case(
        ANALYSIS + ENDLESS,
        f"{ANALYSIS}{run_on(5)}<|end|><|start|>assistant{CHANNEL_CALL}",
        **CHANNELS | {"after_close": CHANNEL_CALL},
        options={"tools": True},
    ),
    "header_finishes_at_budget_0": Case(
        "<|channel>thought\n" + ENDLESS,
        "<|channel>thought\n<channel|>42<turn|>",
        budget=0,
        layout="named_channel",
        end="<channel|>",
        after_close="42<turn|>",
    ),
    **{
        f"{name}_eos_closes_the_thought": Case(
            f" so we{eos}{ENDLESS}",
            " so we</think>\n\n" + ANSWER,
            budget=100,
            report={"closed_by": "eos", "forced_tokens": 2},
        )
        for name, eos in (("first", "<|im_end|>"), ("second", "<|endoftext|>"))
    },
    "no_eos_before_the_answer": Case(f" so{CLOSE}<|im_end|>{ANSWER}", f" so{CLOSE}{ANSWER}"),
    "the_chosen_eos_is_kept": Case(ENDLESS, f"{run_on(5)}{CLOSE}42<|endoftext|>", after_close="42<|endoftext|>"),
    **{
        f"room_for_the_answer_with_budget_{budget}": Case(
            ENDLESS, cut(25), budget, max_tokens=40, report={"budget": 25, "closed_by": "answer_reserve"}
        )
        for budget in (40, -1)
    },
    "answer_tokens_sets_the_reserve": Case(ENDLESS, cut(15), -1, max_tokens=40, options={"answer_tokens": 20}),
    "confident_model_is_closed_at_a_sentence_end": Case(
        " so we. add</think>" + ENDLESS,
        " so we." + CLOSE + ANSWER,
        budget=100,
        options={"confidence_margin": 6},
        report={"reasoning_tokens": 3, "forced_tokens": 3, "closed_by": "confidence"},
    ),
    "confidence_beyond_the_margin_is_left": Case(
        " so we. add</think>\n\n" + ANSWER, budget=100, options={"confidence_margin": 4}, report={"closed_by": "model"}
    ),
    "confidence_inside_a_sentence_is_left": Case(
        " so we add</think>\n\n" + ANSWER, budget=100, options={"confidence_margin": 6}, report={"closed_by": "model"}
    ),
    "confidence_leaves_the_models_own_close": Case(
        [" so we", ".\n", "</think>\n\n" + ANSWER],
        budget=100,
        options={"confidence_margin": 6},
        report={"closed_by": "model"},
    ),
    "loop_is_closed_and_answered": Case(
        " so we" * 400, " so we" * 146 + " so" + cut(0), budget=-1, max_tokens=900, report={"closed_by": "loop"}
    ),
    "loop_rescue_can_be_turned_off": Case(
        " so we" * 400, " so we" * 160 + cut(0), budget=320, max_tokens=900, options={"loop_rescue": False}
    ),
    "penalty_is_on_the_thought_alone": Case(
        f"<think>\n so add we again one{CLOSE}add again<|im_end|>",
        f"<think>\n so we one{CLOSE}add again<|im_end|>",
        budget=100,
        layout="tags",
        options=PENALTY,
        report={"reasoning_tokens": 3, "forced_tokens": 0, "closed_by": "model"},
    ),
    "penalty_leaves_an_answer_with_no_thought": Case("add again so<|im_end|>", layout="tags", options=PENALTY),
    "penalty_is_no_ban": Case(f" so add we{CLOSE}{ANSWER}", budget=100, options=PENALTY | {"hesitation_penalty": 4}),
    "penalty_ends_at_a_cut": Case(
        " so add we one leg to each head",
        f" so we one leg to{CLOSE}add so<|im_end|>",
        after_close="add so<|im_end|>",
        options=PENALTY,
    ),
    "prefix_begins_the_answer_after_a_cut": Case(
        ENDLESS,
        f"{run_on(5)}{CLOSE}so then{ANSWER}",
        options=PREFIX,
        report={"forced_tokens": 5, "reasoning_tokens": 5},
    ),
    "prefix_follows_the_answers_header": Case(
        ANALYSIS + ENDLESS, f"{ANALYSIS}{run_on(5)}{FINAL}so then42<|return|>", **CHANNELS, options=PREFIX
    ),
    "prefix_is_no_answer_yet": Case(
        ENDLESS, f"{run_on(5)}{CLOSE}so then{ANSWER}", after_close=f"<|im_end|>{ANSWER}", options=PREFIX
    ),
    "prefix_follows_no_thought_that_is_off": Case(ENDLESS, "</think>\n\n" + ANSWER, budget=0, options=PREFIX),
    "prefix_follows_no_close_of_the_models": Case(f" so we{CLOSE}{ANSWER}", budget=100, options=PREFIX),
    "prefix_leaves_room_for_a_call": Case(ENDLESS, cut(5), options=PREFIX | {"tools": True}),
    "prefix_over_half_of_the_reserve_is_left_out": Case(ENDLESS, cut(5), options=PREFIX | {"answer_tokens": 3}),
    "budget_0_closes_at_once": Case(ENDLESS, "</think>\n\n" + ANSWER, budget=0, report={"reasoning_tokens": 0}),
}
PLUG_IN_CASES = [name for name, case in CASES.items() if case.options.keys().isdisjoint(PENALTY | PREFIX)]
