import json

import pytest

from thinkcap.tuning import rows
from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.questions import read_questions

PAIRS = [("Café, or tea?", "café"), ('Say "6 x 7"\nin digits', "42")]
JSONL = "".join(json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in PAIRS)
CSV = 'question,answer\n"Café, or tea?",café\n"Say ""6 x 7""\nin digits",42\n'
SEMICOLONS = 'Question;Answer\nCafé, or tea?;café\n"Say ""6 x 7""\nin digits";42\n'


@pytest.fixture
def read(tmp_path):
    def read(data, name="questions.txt", **columns):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return [(each.prompt, each.answer) for each in read_questions(tmp_path / name, **columns)]

    return read


SAVED = {
    "jsonl": JSONL,
    "jsonl from Notepad": ("\n" + JSONL + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "jsonl from PowerShell": JSONL.encode("utf-16"),
    "an indented array": json.dumps([{"Problem": text, "Final Answer": answer} for text, answer in PAIRS], indent=2),
    "a number as the answer": JSONL.replace('"42"', "42"),
    "csv": CSV,
    "csv from Excel": CSV.replace("\n", "\r\n").encode("cp1252"),
    "semicolons": SEMICOLONS,
    "a sep line": "sep=;\n" + SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "a title and empty rows": "My quiz,,\n,,\n" + CSV.replace("café\n", "café,\n,,\n\n").replace("answer", " ANSWER ,"),
    "two files joined": CSV.replace("café\n", "café\nquestion,answer\n"),
    "an index column": ',answer,question\n0,café,"Café, or tea?"\n1,42,"Say ""6 x 7""\nin digits"',
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_every_way_of_saving_gives_the_same_questions(read, data):
    assert read(data) == PAIRS


def test_columns_can_be_named(read):
    data = "Frage,question,Lösung\nWhy?,no,so\n"
    assert read(data, question_column="frage", answer_column="Lösung") == [("Why?", "so")]


@pytest.mark.parametrize(
    ("fields", "question", "answer"),
    [
        ({"answer": "6 x 7 = <<6*7=42>>42\n#### 1,042"}, "?", "1,042"),
        ({"solution": r"\boxed{0.5}, or $\boxed{\frac{1}{2}}$."}, "?", r"\frac{1}{2}"),
        ({"solution": r"\boxed{0}. Or else: \boxed{0}."}, "?", "0"),
        ({"solution": r"So it is \boxed 2.5."}, "?", "2.5"),
        ({"solution": r"So \[\boxed -\frac{1}{2}\]"}, "?", r"-\frac{1}{2}"),
        ({"solution": r"So it is $\boxed 2$."}, "?", "2"),
        ({"answer": 0}, "?", "0"),
        ({"answer": {"é": [1.5, 2, "#### 3"]}}, "?", '{"é": [1.5, 2, "#### 3"]}'),
        ({"answer": [1], "schema": {"type": "array"}}, "?", "[1]"),
        ({"answer": 1, "choices": ["no", "yes"]}, "?\n\nA. no\nB. yes", "B"),
        ({"answer": "no", "options": ["no", "yes"]}, "?\n\nA. no\nB. yes", "A"),
    ],
)
def test_forms_of_an_answer(read, fields, question, answer):
    assert read(json.dumps({"question": "?", **fields})) == [(question, answer)]


CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Legs?"}]
SCHEMA = {"type": "object", "properties": {"legs": {"type": "number", "minimum": 0.5}}}
TOOL = {"type": "function", "function": {"name": "count", "description": "", "parameters": SCHEMA}}
CALL = {"id": "1", "type": "function", "function": {"name": "count", "arguments": '{"legs": 4}'}}


@pytest.fixture
def read_row(tmp_path):
    def read_row(row):
        (tmp_path / "row.jsonl").write_text(row if isinstance(row, str) else json.dumps(row))
        return read_questions(tmp_path / "row.jsonl")[0]

    return read_row


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"messages": CHAT, "answer": 4}, "4"),
        ({"messages": json.dumps(CHAT), "answer": 4}, "4"),
        ({"input": CHAT, "ideal": "4"}, "4"),
        ({"messages": [*CHAT, {"role": "assistant", "content": "Four"}]}, "Four"),
        ({"messages": [*CHAT, {"role": "assistant", "content": "Four"}], "answer": 4}, "4"),
        (
            {"messages": [*CHAT, {"role": "assistant", "tool_calls": [CALL]}]},
            '{"name": "count", "arguments": {"legs": 4}}',
        ),
    ],
)
def test_a_conversation_is_asked_without_its_answer(read_row, row, answer):
    question = read_row(row)
    assert (question.messages("Another system prompt."), question.answer) == (CHAT, answer)


@pytest.mark.parametrize(
    ("cells", "schema", "tools"),
    [
        ({"schema": SCHEMA}, SCHEMA, []),
        ({"JSON schema": json.dumps(SCHEMA)}, SCHEMA, []),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, SCHEMA, []),
        ({"tools": [TOOL]}, None, [TOOL]),
        ({"tools": json.dumps([TOOL["function"]])}, None, [TOOL]),
    ],
)
def test_a_schema_or_tools_make_another_question(read_row, cells, schema, tools):
    plain = {"question": "Legs?", "answer": 4}
    question = read_row(plain | cells)
    assert (question.schema, question.tools, question.messages("Be brief.")) == (schema, tools, CHAT)
    assert question.key != read_row(plain).key


@pytest.mark.parametrize(
    "others", [{}, {"schema": "CREATE TABLE t"}, {"schema": {"t": ["id"]}}, {"tools": ["abacus"]}, {"messages": CHAT}]
)
def test_a_plain_row_keeps_its_key_of_version_1(read_row, others):
    assert read_row({"question": "Short?", "answer": 42, **others}).key == "71a5e96e0807e5e2"


def test_numbers_among_choices_are_asked_as_they_were_written(read_row):
    assert read_row('{"question": "?", "answer": "A", "choices": [1.50, 1e3]}').prompt == "?\n\nA. 1.50\nB. 1e3"


def test_a_decimal_comma_is_read_beside_semicolons(read):
    assert read("question;answer\na;3,5\nb;1.234,5\nc;1 250,75\n") == [("a", "3.5"), ("b", "1234.5"), ("c", "1250.75")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (JSONL + '{"question": "a", "answer": \n' + JSONL, "line 3: the entry that begins here is not valid JSON"),
        (JSONL + '\n{"question": "a"}', "line 4: there is no answer, only 'question'"),
        (JSONL + '{"question": " ", "answer": 1}', "line 3: the question is empty"),
        (JSONL + '{"question": "a", "answer": [1, 2]}', "line 3: the answer must be text, a number or"),
        ('{"messages": [{"content": "a"}], "answer": 1}', "line 1: a message is malformed: .*`role`"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "line 1: the messages hold none from the user"),
        ('{"question": "a", "answer": 1, "tools": [{"function": 5}]}', r"line 1: tools\[0\] is malformed"),
        ('{"question": "a", "answer": 1, "tools": [{"name": "f"}], "schema": {"enum": [1]}}', "a schema or tools"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}], "answer": 1}', "line 1: .* an image"),
        ('{"question": "a", "answer": 1, "response_format": {"type": "json_schema"}}', "line 1: .* has no json_schema"),
        ("question,answer,schema\na,1,{type}", "line 2: the schema cell is not valid JSON"),
        (JSONL + '{"question": "\\ud800", "answer": 1}', "line 3: .*surrogates"),
        ('[["a", "b"]]', "line 1: expected an object"),
        ('["a", "b"]\n["c", "d"]', "line 2: expected an object"),
        ('{"data": [{"question": "a", "answer": 1}, {"question": "b"}]}', r"line 1, data\[1\]: there is no answer"),
        ('{"questions": ["a", "b"], "answers": ["c", "d"]}', "line 1: the question must be text"),
        (json.dumps({"question": "a", "choices": [*range(27)]}), "line 1: there are 27 choices"),
        ('{"instruction": "a", "question": ""}', "line 1: the question is empty"),
        ("Why?\tSo\n", "line 1: .* names no question and answer columns"),
        (JSONL + "42", "line 3: expected an object"),
        ('{"question": "a", "answer": 1, "choices": [1, 2]}', "line 1: .* could be choice B by position or A"),
        (CSV + "One, or two?,two\n", "line 5: 3 cells under 2 columns"),
        (CSV + '"One,two\nThree,four\n', "line 5: a quote is unclosed"),
        (CSV + "Why?,\n", "line 5: the answer is empty"),
        ("question;answer\na;1,234\n", "line 2: 1,234 could be thousands or a fraction"),
        ("\nfoo,bar\n1,2\n", "line 2: 'foo,bar' names no question and answer columns"),
        ("question,answer\n", "holds no questions"),
        ("", "is empty"),
        (b"PK\x03\x04", "save it as CSV or JSONL"),
    ],
)
def test_a_fault_is_named_with_its_line(read, data, cause):
    with pytest.raises(TuneError, match=cause):
        read(data)


def test_a_missing_or_huge_file_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(TuneError, match="No such file"):
        read_questions(tmp_path / "absent.csv")
    monkeypatch.setattr(rows, "LARGEST_FILE", 10)
    with pytest.raises(TuneError, match="over the limit"):
        read(CSV)
