"""Files in the shapes of well-known data sets."""

import json

import pytest

from thinkcap.tuning import questions
from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.grading import by_choice, by_form, is_right
from thinkcap.tuning.questions import read_questions

BIRDS = "Which flies?\n\nA. Mole\nB. Wren"


@pytest.fixture
def read(tmp_path):
    def read(content, name="q.txt", **options):
        data = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_questions(tmp_path / name, tell=read.told.append, **options)

    read.told = []
    return read


def pairs(found):
    return [(each.prompt, each.answer) for each in found]


WHOLE = {
    "Alpaca": ({"instruction": "Name it.", "input": "A lemon", "output": "Fruit"}, "Name it.\n\nA lemon", "Fruit"),
    "Alpaca with no input": ({"instruction": "Name it.", "input": "", "output": "No"}, "Name it.", "No"),
    "Dolly": ({"instruction": "Who?", "context": "Ann ran.", "response": "Ann"}, "Who?\n\nAnn ran.", "Ann"),
    "BoolQ": ({"question": "Did she?", "passage": "Ann ran.", "answer": True}, "Ann ran.\n\nDid she?", "True"),
    "passages": ({"query": "Who?", "contexts": ["Ann ran.", "Bo."], "a": "Bo"}, "Ann ran.\n\nBo.\n\nWho?", "Bo"),
    "OpenOrca": (
        {"system_prompt": "Be brief.", "question": "Who?", "response": "Ann"},
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}],
        "Ann",
    ),
    "OpenOrca with no system prompt": ({"system_prompt": "", "question": "Who?", "response": "Ann"}, "Who?", "Ann"),
    "ShareGPT": (
        {"system": "Hush.", "conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Ann"}]},
        [{"role": "system", "content": "Hush."}, {"role": "user", "content": "Who?"}],
        "Ann",
    ),
    "MMLU in columns": ("question,A,B,answer\nWhich flies?,Mole,Wren,B", BIRDS, "B"),
    "choices and no answer": ("question,A,B,C\nWhich flies?,Mole,Wren,", BIRDS, ""),
    "Q and A": ("Q,A\nWho?,Ann", "Who?", "Ann"),
    "named columns": ("question;Option A;Option B;Correct\nWhich flies?;Mole;Wren;Wren", BIRDS, "B"),
    "pandas": ("question,choices,answer\nWhich flies?,\"['Mole', 'Wren']\",1", BIRDS, "B"),
    "choices as text": ({"problem": "Sum?", "options": "a ) 3 , b ) 4", "correct": "b"}, "Sum?\n\na ) 3 , b ) 4", "b"),
    "ARC": (
        {"question": "Which flies?", "choices": {"text": ["Mole", "Wren"], "label": ["1", "2"]}, "answerKey": "1"},
        BIRDS,
        "A",
    ),
    "ARC as published": (
        {
            "question": {
                "stem": "Which flies?",
                "choices": [{"text": "Mole", "label": "A"}, {"text": "Wren", "label": "B"}],
            },
            "answerKey": "B",
        },
        BIRDS,
        "B",
    ),
    "MedQA": ({"question": "Which flies?", "options": {"A": "Mole", "B": "Wren"}, "answer": "Wren"}, BIRDS, "B"),
    "HellaSwag": ({"ctx": "Which flies?", "endings": ["Mole", "Wren"], "label": "1"}, BIRDS, "B"),
    "WinoGrande": ({"sentence": "Which flies?", "option1": "Mole", "option2": "Wren", "answer": "1"}, BIRDS, "A"),
    "a wrapper": ({"data": [{"question": "Who?", "answer": "Ann"}]}, "Who?", "Ann"),
}  # fmt: skip


@pytest.mark.parametrize(("content", "prompt", "answer"), WHOLE.values(), ids=WHOLE)
def test_the_whole_question_is_asked(read, content, prompt, answer):
    assert pairs(read(content)) == [(prompt, answer)]
    assert [note for note in read.told if "as multiple choices" not in note] == []


def test_columns_that_are_taken_as_choices_are_named_once(read):
    read("question,a,B,answer\nWhat is a times b?,2,1,2\nAnd now?,3,1,3")
    assert len(read.told) == 1
    assert "asked as multiple choices: 'a', 'B'." in read.told[0]


@pytest.mark.parametrize("grade", [by_form, by_choice])
@pytest.mark.parametrize(
    ("choices", "key", "right", "wrong"),
    [
        ([*"3456"], "B", [r"\boxed{4}", "2+2 = 4.0", "B", r"Not A. \boxed{4}"], [r"B? \boxed{5}", "Answer: A, not 4"]),
        (["Mole", "Trout"], "B", ["The answer is Trout.", "trout, since it swims", "option b"], ["Mole", "Eel"]),
        (["Iron", "Vitamin A"], "B", ["The answer is Vitamin A."], ["A"]),
        (["Vitamin B", "Iron"], "B", ["B"], ["The answer is Vitamin B."]),
        (["B", "A"], "A", ["A"], ["B"]),
        (["Paris", "Paris, Texas"], "A", ["Paris"], ["Paris, Texas"]),
        (["2", r"\sqrt{2}"], "B", [r"\boxed{2^{1/2}}"], [r"\boxed{2}"]),
        ([f"w{n}" for n in range(26)], "Z", ["So I pick Z.", "Answer: w25"], ["The answer is K, not Z."]),
    ],
)
def test_a_choice_counts_by_its_letter_or_its_text(read, grade, choices, key, right, wrong):
    [question] = read({"question": "?", "choices": choices, "answer": key})
    assert [given for given in right + wrong if is_right(given, question, grade)] == right


@pytest.mark.parametrize("key", ["Option B", "option_b", "B. Trout", "(b) Trout", "trout", "(B)", "Choice 2", "b"])
def test_ways_to_name_the_right_choice(read, key):
    assert read({"question": "?", "choices": ["2", "Trout", "Eel"], "answer": key})[0].answer == "B"


def test_all_of_a_solutions_boxes_are_expected(read):
    [question] = read({"problem": "?", "solution": r"$x=\boxed{2}$ or $x=\boxed{-2}$"})
    right = [r"\boxed{-2, 2}", r"\boxed{\pm 2}", r"\boxed{-2} and \boxed{2}"]
    assert [given for given in [*right, r"\boxed{-2}", r"\boxed{2}"] if is_right(given, question, by_form)] == right
    assert "several different results" in read.told[0]


@pytest.mark.parametrize("rows", [[{"question": "Who?"}], [{"q": "Who?"}], ["Who?"]])
def test_an_instruction_beside_a_list_is_for_each_row(read, rows):
    assert pairs(read({"instruction": "Be brief.", "data": rows})) == [("Be brief.\n\nWho?", "")]
    assert pairs(read({"instruction": "Why?", "examples": rows, "output": "So"})) == [("Why?", "So")]


@pytest.mark.parametrize("at", range(4))
@pytest.mark.parametrize(
    "line", ["Goal?", "Question?", "Define: word, sentence, paragraph", "Rank word, sentence", "Use: a, problem, label"]
)
def test_no_prompt_is_taken_for_a_header(read, line, at):
    prompts = ["What is 2+2?", "Name a red fruit.", "List the planets, in order"]
    prompts.insert(at, line)
    assert [each.prompt for each in read("\n".join(prompts))] == prompts
    assert [each.prompt for each in read("\n".join(["question", *prompts]))] == prompts


def test_a_title_is_said_to_be_left_out(read):
    assert pairs(read("My quiz\nid, question, answer\n1, Who?, Ann")) == [("Who?", "Ann")]
    assert "Line 2 of" in read.told[0]


def test_any_of_squads_answers_is_right(read):
    flat = {"context": "Ann Lee ran.", "question": "Who?", "answers": {"text": ["Ann", "Lee"], "answer_start": [0, 4]}}
    asked = {"question": "Who?", "answers": [{"text": "Ann"}, {"text": "Lee"}]}
    nested = {"data": [{"paragraphs": [{"context": "Ann Lee ran.", "qas": [asked]}]}]}
    for [found] in (read(flat), read(nested)):
        assert (found.prompt, found.answer, found.also_right) == ("Ann Lee ran.\n\nWho?", "Ann", ["Lee"])


@pytest.mark.parametrize(
    ("choices", "answers", "letters"),
    [
        (["2", "0", "7"], [0, 1, 2], "ABC"),
        (["2", "0", "7"], [0, 7], "BC"),
        ([*"xyz"], [1, 3], "AC"),
        ([*"358"], [3], "A"),
    ],
)
def test_the_whole_file_shows_whether_a_number_is_a_position_or_a_text(read, choices, answers, letters):
    found = read([{"question": "?", "choices": choices, "answer": answer} for answer in answers])
    assert "".join(each.answer for each in found) == letters


def test_each_column_that_is_left_out_is_named_once(read, tmp_path):
    read("question,Hint\x1b[2J,answer,empty,Answer,schema\na,b,c,,d,e\nf,g,h,,i,\n")
    names = r"'Hint\x1b[2J', 'Answer (column 5)', 'schema'"
    assert read.told == [f"These columns of {tmp_path / 'q.txt'} are left out: {names}."]


def test_a_named_answer_is_never_shown_to_the_model(read):
    assert pairs(read({"question": "Who?", "context": "Ann"}, answer_column="context")) == [("Who?", "Ann")]


@pytest.mark.parametrize(
    "content",
    [
        ["Hi, you?", '"Hm" is what?'],
        {"prompts": ["Hi, you?", '"Hm" is what?']},
        '"Hi, you?"\n"\\"Hm\\" is what?"',
        'Hi, you?\n\n"Hm" is what?\n',
        'prompt\nHi, you?\n"Hm" is what?\n',
    ],
)
def test_a_plain_list_of_prompts(read, content):
    name = "q.jsonl" if str(content).startswith('"') else "q.txt"
    assert pairs(read(content, name)) == [("Hi, you?", ""), ('"Hm" is what?', "")]


@pytest.mark.parametrize("prompts", [['"Hi" in French?', '"Bye"'], ['"Hi, she said', "Why?"], ['"Hi', 'Is it 5"']])
def test_a_tsv_cell_may_begin_with_a_quote(read, prompts):
    table = "question\tanswer\n" + "".join(f"{prompt}\t1\n" for prompt in prompts)
    assert pairs(read(table, "q.tsv")) == [(prompt, "1") for prompt in prompts]


def test_beside_decimal_commas_three_digits_may_be_a_fraction(read):
    assert [read(f"question\tanswer\na\t{other}\nb\t1,250")[1].also_right for other in ("3,5", "3")] == [["1.250"], []]


def test_an_encoding_that_is_no_utf_is_told_and_can_be_named(read):
    table = "question,answer\nСколько будет два плюс два?,4\n"
    for found in (read(table.encode("utf-16")), read(table.encode("cp866"), encoding="cp866")):
        assert (pairs(found), read.told) == ([("Сколько будет два плюс два?", "4")], [])
    assert pairs(read(table.encode("cp1251"))) == [("Сколько будет два плюс два?", "4")]
    assert "is read as Windows-1251" in read.told[0]
    with pytest.raises(TuneError, match=r"byte 0xd1 .* --encoding"):
        read(table.encode("cp1251"), encoding="utf-8")


def test_nested_rows_cannot_outgrow_the_limit(read, monkeypatch):
    monkeypatch.setattr(questions, "LARGEST_FILE", 2000)
    with pytest.raises(TuneError, match="nested rows come to over"):
        read({"context": "x" * 1000, "data": ["a"] * 10})
