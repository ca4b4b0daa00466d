"""A real image, and a Modelfile's own parameters, steered on Ollama."""

import json

from support.live_gateway import GREEDY, gateway_before_server
from support.pictures import asking, picture
from support.served import STORY
from support.servers import MODEL_NAME, MODELFILE, engine_folder, fetch, ollama_server

QUESTION = "Describe this image in detail."
ENCODER = f"FROM {engine_folder('llama_cpp') / 'smolvlm-mmproj.gguf'}"
TEMPLATE = '''
TEMPLATE """<|im_start|>{{ range .Messages }}{{ if eq .Role "user" }}User{{ else }}Assistant{{ end }}: {{ if .Thinking
}}<think>
{{ .Thinking }}
</think>

{{ end }}{{ .Content }}<end_of_utterance>
{{ end }}Assistant: <think>
"""
'''


def test_a_thought_about_an_image_is_cut():
    image = picture("red")
    with ollama_server(ENCODER + TEMPLATE, model="smolvlm.gguf") as url, gateway_before_server(url) as running:
        reply = running.chat(asking(QUESTION, image), thinking_budget=6, max_tokens=40, **GREEDY)
        messages = [{"role": "user", "content": QUESTION, "images": [image]}]
        ask = {"model": MODEL_NAME, "messages": messages, "stream": False, "options": {"num_predict": 1}}
        own = json.loads(fetch(f"{url}/api/chat", ask)[1])
    report, message = reply.thinkcap, reply.choices[0].message
    print("MEASURED", reply, own)
    assert (report["mode"], report["closed_by"], report["reasoning_tokens"]) == ("steer", "budget", 6)
    assert "red" in message.content and "red" not in message.reasoning
    assert reply.usage.prompt_tokens == own["prompt_eval_count"] > 64


def test_a_modelfiles_stop_words_and_length_limit_hold_for_the_answer():
    parameters = 'PARAMETER stop " the"\nPARAMETER num_predict 40\n'
    with ollama_server(MODELFILE + parameters, model="thinker.gguf") as url, gateway_before_server(url) as running:
        stopped, free = running.chat(STORY, **GREEDY), running.chat(STORY, stop="never", **GREEDY)
    assert " the" in stopped.choices[0].message.reasoning and stopped.thinkcap["closed_by"] == "answer_reserve"
    before, found, _ = free.choices[0].message.content.partition(" the")
    assert (stopped.choices[0].message.content, found, free.usage.completion_tokens) == (before, " the", 40)
