"""What Ollama's client must get from the gateway, before any real server."""

import ollama

from .served import STORY
from .servers import MODEL_NAME

OPTIONS = {"thinking_budget": 6, "thinking_window": 0, "num_predict": 20, "temperature": 0, "num_thread": 1}


def ollama_client(url):
    return ollama.Client(url, trust_env=False)


def check_a_cut_chat(url):
    client = ollama_client(url)
    [listed] = client.list().models
    assert listed.model.removesuffix(":latest") == MODEL_NAME
    assert "thinking" in client.show(listed.model).capabilities
    whole = client.chat(listed.model, STORY, options=OPTIONS, logprobs=True)
    pieces = [piece.message for piece in client.chat(listed.model, STORY, options=OPTIONS, stream=True)]
    assert "".join(piece.thinking or "" for piece in pieces) == whole.message.thinking
    assert "".join(piece.content for piece in pieces) == whole.message.content != ""
    assert "".join(entry.token for entry in whole.logprobs[:6]).strip() == whole.message.thinking
    handed_back = [*STORY, {"role": "assistant", "thinking": "".join(entry.token for entry in whole.logprobs[:3])}]
    rest = client.chat(listed.model, handed_back, options=OPTIONS).message.thinking
    assert (handed_back[-1]["thinking"] + rest).strip() == whole.message.thinking
