"""What a Modelfile brings, steered on a real Ollama: an image encoder, parameters and a BOS."""

import json
import re
import shutil

import gguf

from support.live_gateway import GREEDY, OPENING, count, gateway_before_server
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


def test_a_thought_about_an_image_is_cut_and_only_the_close_is_read_again(monkeypatch, capsys):
    monkeypatch.setenv("OLLAMA_DEBUG", "1")
    image = picture("red")
    with ollama_server(ENCODER + TEMPLATE, model="smolvlm.gguf") as url, gateway_before_server(url) as running:
        reply = running.chat(asking(QUESTION, image), thinking_budget=6, max_tokens=40, **GREEDY)
        messages = [{"role": "user", "content": QUESTION, "images": [image]}]
        ask = {"model": MODEL_NAME, "messages": messages, "stream": False, "options": {"num_predict": 1}}
        own = json.loads(fetch(f"{url}/api/chat", ask)[1])
    report, message = reply.thinkcap, reply.choices[0].message
    assert (report["mode"], report["closed_by"], report["reasoning_tokens"]) == ("steer", "budget", 6)
    assert "red" in message.content and "red" not in message.reasoning
    assert reply.usage.prompt_tokens == own["prompt_eval_count"] > 64
    *_, after_cut, _ = re.findall(r"loading cache slot.* remaining=(\d+)", capsys.readouterr().out)
    assert int(after_cut) <= 1 + report["forced_tokens"]


def test_a_modelfiles_stop_words_and_length_limit_hold_for_the_answer():
    parameters = 'PARAMETER stop ","\nPARAMETER num_predict 40\n'
    with ollama_server(MODELFILE + parameters, model="thinker.gguf") as url, gateway_before_server(url) as running:
        stopped, free = running.chat(STORY, **GREEDY), running.chat(STORY, stop="never", **GREEDY)
    assert "," in stopped.choices[0].message.reasoning and stopped.thinkcap["closed_by"] == "answer_reserve"
    before, found, _ = free.choices[0].message.content.partition(",")
    assert (stopped.choices[0].message.content, found, free.usage.completion_tokens) == (before, ",", 40)


def test_a_model_whose_tokenizer_adds_a_bos_reads_only_one(tmp_path):
    """Its BOS is <|im_start|>, with which the template begins too."""
    model = shutil.copy(engine_folder("llama_cpp") / "thinker.gguf", tmp_path)
    file = gguf.GGUFReader(model, "r+")
    file.fields["tokenizer.ggml.add_bos_token"].parts[-1][0] = True
    file.data.flush()
    with ollama_server(MODELFILE, model=model) as url, gateway_before_server(url) as running:
        reply = running.chat(STORY, thinking_budget=4, max_tokens=16, **GREEDY)
    assert reply.usage.prompt_tokens == count(OPENING.format(STORY[0]["content"]))
