"""Ordinary requests in each dialect. They are greedy and short, and none leaves the model in the middle of a thought.

Most turn thinking off. In the others, the history shows a thought of one word, which the model copies and closes.
"""

from typing import NamedTuple

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"


class Case(NamedTuple):
    route: str
    body: dict


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def text(words, kind="text"):
    return {"type": kind, "text": words}


QUESTION, BRIEF = "What is the capital of France?", "You are a geographer."
ASKED = [user(QUESTION)]
OFF = {"chat_template_kwargs": {"enable_thinking": False}}
SHORT, LONG = 4, 32  # In tokens. The model ends a long reply itself, well before the limit.
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Says the weather."}
FUNCTION = {"type": "function", "function": WEATHER | {"parameters": PLACE}}
CALL = {"name": "weather", "arguments": '{"city": "Paris"}'}
WHEN = "What is the weather in Paris?"


def chat(messages=ASKED, **fields):
    return Case(CHAT, {"messages": messages, "max_tokens": SHORT, **OFF, **fields})


def completion(prompt="The capital of France is", **fields):
    return Case(COMPLETIONS, {"prompt": prompt, "max_tokens": SHORT, **fields})


def response(given=QUESTION, **fields):
    return Case(RESPONSES, {"input": given, "max_output_tokens": SHORT, "store": False, **OFF, **fields})


def message(messages=ASKED, **fields):
    off = {} if "chat_template_kwargs" in fields else OFF | {"thinking": {"type": "disabled"}}  # SGLang reads the last.
    return Case(MESSAGES, {"messages": messages, "max_tokens": SHORT, **off, **fields})


def thrice(*turn):
    """The same question and reply three times, and then the question."""
    return [user("Hi"), *turn] * 3 + [user("Hi")]


ON = {"chat_template_kwargs": {"enable_thinking": True}}
CORPUS = {
    "chat": chat(stream_options={"include_usage": True}),
    "chat-thought": chat(
        thrice(assistant("Hello", reasoning_content="Greet", reasoning="Greet")), max_tokens=LONG, **ON
    ),
    "chat-system-and-parts": chat([{"role": "system", "content": BRIEF}, user([text("Café or 茶?"), text("Pick.")])]),
    "chat-history": chat([user("I am Ann.") | {"name": "ann"}, assistant("Hello."), user("Who am I?")]),
    "chat-prefill": chat([*ASKED, assistant("It is")], continue_final_message=True, add_generation_prompt=False),
    "chat-stop": chat(stop=[" of", "\n\n"]),
    "chat-many-stops": chat(stop=[*(f"<{number}>" for number in range(100)), " of"]),
    "chat-newer-limit": chat(max_completion_tokens=2),
    "chat-sampling": chat(seed=None, frequency_penalty=0.5, presence_penalty=0.5, logit_bias={"504": -100}),
    "chat-client-defaults": chat(n=1, user="ann", stop=None, tools=None, store=False, response_format={"type": "text"}),
    "chat-logprobs": chat(logprobs=True, top_logprobs=2),
    "chat-schema": chat(
        response_format={"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}, max_tokens=LONG
    ),
    "chat-tool-result": chat(
        [
            user(WHEN),
            assistant(None, tool_calls=[{"id": "call_1", "type": "function", "function": CALL}]),
            {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
        ],
        tools=[FUNCTION],
    ),
    "chat-tool-call": chat(
        [user(WHEN), assistant(None, tool_calls=[{"id": "call_1", "type": "function", "function": CALL}])] * 2
        + [user(WHEN)],
        tools=[FUNCTION],
        max_tokens=2 * LONG,
    ),
    "chat-tool-forbidden": chat([user(WHEN)], tools=[FUNCTION], tool_choice="none"),
    "chat-required-without-tools": chat(tool_choice="required"),
    "chat-too-long": chat([user("So be it. " * 400)]),
    "chat-no-messages": chat([]),
    "completion": completion(stream_options={"include_usage": True}),
    "completion-ids": completion([504, 3575, 282, 4649, 314]),
    "completion-two-prompts": completion(["One, two,", "Monday, Tuesday,"], max_tokens=2),
    "completion-stop": completion("One, two,", stop=" four"),
    "completion-logprobs": completion(logprobs=2, max_tokens=2),
    "completion-echo": completion(echo=True, max_tokens=2),
    "completion-closed-thought": completion(
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\nGreet\n</think>\n\n"
    ),
    "completion-empty": completion(""),
    "response": response(),
    "response-thought": response(
        thrice(
            {"type": "reasoning", "id": "rs_1", "summary": [], "content": [text("Greet", "reasoning_text")]},
            assistant(
                [text("Hello", "output_text") | {"annotations": []}], type="message", id="msg_1", status="completed"
            ),
        ),
        max_output_tokens=LONG,
        **ON,
    ),
    "response-instructions-and-parts": response([user([text(QUESTION, "input_text")])], instructions=BRIEF),
    "response-settings": response(metadata={"team": "a"}, parallel_tool_calls=False, truncation="disabled", user="ann"),
    "response-tool-result": response(
        [
            user(WHEN),
            {"type": "function_call", "call_id": "call_1", **CALL},
            {"type": "function_call_output", "call_id": "call_1", "output": "Sunny"},
        ],
        tools=[{"type": "function", **WEATHER, "parameters": PLACE, "strict": False}],
    ),
    "message": message(metadata={"user_id": "ann"}),
    "message-thought": message(
        thrice(assistant([{"type": "thinking", "thinking": "Greet", "signature": ""}, text("Hello")])),
        max_tokens=LONG,
        **ON,
    ),
    "message-system-and-blocks": message(
        [user([text(QUESTION)])], system=[text(BRIEF) | {"cache_control": {"type": "ephemeral"}}]
    ),
    "message-stop": message(stop_sequences=[" of"]),
    "message-tool-result": message(
        [
            user(WHEN),
            assistant([{"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Paris"}}]),
            user([{"type": "tool_result", "tool_use_id": "call_1", "content": "Sunny"}]),
        ],
        tools=[WEATHER | {"input_schema": PLACE}],
    ),
}
