"""Files in the shapes of well-known data sets."""

import json

import pytest

from thinkcap.tuning import questions
from thinkcap.tuning.errors import TuneError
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
    assert (pairs(read(content)), read.told) == ([(prompt, answer)], [])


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
