"""One tool loop in each client API, through the real clients, with each turn reduced to a common form."""

import json
from typing import NamedTuple

WEATHER = {
    "name": "weather",
    "description": "The forecast.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
}
CLOCK = {"name": "clock", "description": "The time.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]
SYSTEM, QUESTION = "Be brief.", "Is it warm?"
MAX_TOKENS, MOST_TURNS = 800, 5


class Turn(NamedTuple):
    thought: str
    text: str
    calls: list[tuple[str, dict]]
    tokens: tuple[int, int, int]  # Of the prompt, the reply and its thought.


def result_of(name, arguments):
    return f"{name} says {arguments.get('city', 'noon')}"


def chat_loop(running, budget, stream):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    ask = {"model": running.model, "tools": TOOLS, "max_tokens": MAX_TOKENS, "extra_body": {"thinking_budget": budget}}
    for _ in range(MOST_TURNS):
        if stream:
            usage = {"include_usage": True}
            with running.client.chat.completions.stream(messages=messages, stream_options=usage, **ask) as events:
                reply = events.get_final_completion()
        else:
            reply = running.client.chat.completions.create(messages=messages, **ask)
        message, usage = reply.choices[0].message, reply.usage
        calls = {
            call.id: (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []
        }
        assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
        tokens = usage.prompt_tokens, usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens
        yield Turn(message.reasoning_content, message.content or "", [*calls.values()], tokens)
        if not calls:
            return
        messages.append(message)
        messages += [{"role": "tool", "tool_call_id": key, "content": result_of(*call)} for key, call in calls.items()]


def anthropic_client(running, api_key="key"):
    import anthropic

    return anthropic.Anthropic(base_url=running.url, api_key=api_key, max_retries=0)


ANTHROPIC_TOOLS = [
    {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
    for each in (WEATHER, CLOCK)
]


def messages_loop(running, budget, stream):
    messages = [{"role": "user", "content": QUESTION}]
    ask = {"model": running.model, "system": SYSTEM, "tools": ANTHROPIC_TOOLS, "max_tokens": MAX_TOKENS}
    ask["thinking"] = {"type": "enabled", "budget_tokens": budget}
    with anthropic_client(running) as client:
        for _ in range(MOST_TURNS):
            if stream:
                with client.messages.stream(messages=messages, **ask) as events:
                    reply = events.get_final_message()
            else:
                reply = client.messages.create(messages=messages, **ask)
            calls = {block.id: (block.name, block.input) for block in reply.content if block.type == "tool_use"}
            assert reply.stop_reason == ("tool_use" if calls else "end_turn")
            text, usage = "".join(block.text for block in reply.content if block.type == "text"), reply.usage
            prompt_tokens = usage.input_tokens + (usage.cache_read_input_tokens or 0)
            tokens = prompt_tokens, usage.output_tokens, usage.output_tokens_details.thinking_tokens
            yield Turn(reply.content[0].thinking, text, [*calls.values()], tokens)
            if not calls:
                return
            results = [{"type": "tool_result", "tool_use_id": key, "content": result_of(*calls[key])} for key in calls]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


RESPONSES_TOOLS = [{"type": "function", **function} for function in (WEATHER, CLOCK)]


def responses_loop(running, budget, stream):
    items = [{"role": "user", "content": QUESTION}]
    ask = {"model": running.model, "instructions": SYSTEM, "tools": RESPONSES_TOOLS, "max_output_tokens": MAX_TOKENS}
    ask["extra_body"] = {"thinking_budget": budget}
    for _ in range(MOST_TURNS):
        if stream:
            with running.client.responses.stream(input=items, **ask) as events:
                reply = events.get_final_response()
        else:
            reply = running.client.responses.create(input=items, **ask)
        assert reply.status == "completed"
        made = (item for item in reply.output if item.type == "function_call")
        calls, usage = {item.call_id: (item.name, json.loads(item.arguments)) for item in made}, reply.usage
        tokens = usage.input_tokens, usage.output_tokens, usage.output_tokens_details.reasoning_tokens
        yield Turn(reply.output[0].content[0].text, reply.output_text, [*calls.values()], tokens)
        if not calls:
            return
        items += reply.output
        items += [{"type": "function_call_output", "call_id": key, "output": result_of(*calls[key])} for key in calls]


LOOPS = {"chat": chat_loop, "messages": messages_loop, "responses": responses_loop}


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
