import pickle

import pydantic
import pytest

from thinkcap import Reply, Report, SchemaError, ToolCall
from thinkcap.client.schema import Schema

from support.cases import ENDLESS


class Animal(pydantic.BaseModel):
    legs: int


def test_a_pydantic_class_is_sent_as_its_schema_and_comes_back_as_an_instance(client, server):
    server.say(ENDLESS, '{"legs": 4}<|im_end|>')
    assert client.chat("Hi", budget=3, schema=Animal).parsed == Animal(legs=4)
    assert server.calls[-1][1]["json_schema"] == Animal.model_json_schema()
    with client.stream("Hi", budget=3, schema=Animal) as stream:
        assert stream.reply().parsed == Animal(legs=4)
    assert client.chat("Hi", budget=3, schema={}).parsed == {"legs": 4}
    assert client.chat("Hi", budget=3).parsed is None


@pytest.mark.parametrize(
    ("schema", "answer", "cause"),
    [
        (Animal, '{"legs": "' + " so" * 99, "ran out of tokens"),
        ({"type": "array"}, "[" + "1," * 99, "ran out of tokens"),
        ({"type": "integer"}, "1" * 200, "ran out of tokens"),
        (Animal, '{"legs": "many"}<|im_end|>', r"(?s)does not fit.*legs"),
        ({"type": "object"}, "Four.<|im_end|>", "does not fit"),
    ],
    ids=["class", "dict", "number", "invalid", "prose"],
)
def test_broken_json_is_an_error_that_keeps_the_reply(client, server, schema, answer, cause):
    server.say(ENDLESS, answer)
    keywords = {"budget": 3, "max_tokens": 40, "schema": schema}
    with pytest.raises(SchemaError, match=cause) as raised:
        client.chat("Hi", **keywords)
    assert pickle.loads(pickle.dumps(raised.value)).reply.content[:5] == answer[:5]
    with pytest.raises(SchemaError, match=cause), client.stream("Hi", **keywords) as stream:
        list(stream)
    assert isinstance(client.batch(["Hi"], progress=False, **keywords)[0], SchemaError)


def test_whole_json_is_a_success_even_if_spaces_then_ran_out(client, server):
    server.say(ENDLESS, '{"legs": 4}' + " \n" * 99)
    reply = client.chat("Hi", budget=3, max_tokens=40, schema=Animal)
    assert (reply.finish_reason, reply.parsed) == ("length", Animal(legs=4))


def test_a_turn_that_calls_a_tool_has_nothing_to_parse():
    reply = Reply("", "", "tool_calls", Report(9, 8, 7, 3, 2, "model"), tool_calls=[ToolCall("1", "clock", {})])
    assert Schema(Animal).parse(reply) == reply
