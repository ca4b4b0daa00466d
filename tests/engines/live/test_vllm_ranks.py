"""The plug-in in a real vLLM with two tensor-parallel ranks. Each samples for itself, so both must cut alike."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.served import prompt, split, tokenizer
from support.servers import MODEL_NAME, vllm_server
from support.thinker import thinker_folder


def write_with_even_heads(folder):
    """The model has three groups of attention heads. A fourth, all zeros, changes no output and lets it be halved."""
    for file in thinker_folder().glob("*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((folder / "config.json").read_text())
    config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    config |= {name: config[name] * 4 // 3 for name in ("num_attention_heads", "num_key_value_heads")}
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(thinker_folder() / "model.safetensors")
    for name, weight in weights.items():
        if "self_attn" in name:
            axis = int("o_proj" in name)
            weights[name] = torch.cat([weight, torch.zeros_like(weight.chunk(3, axis)[0])], axis)
    save_file(weights, folder / "model.safetensors")


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    write_with_even_heads(folder := tmp_path_factory.mktemp("even_heads"))
    flags = ["--tensor-parallel-size", "2", "--logits-processors", "thinkcap.engines.vllm:ThinkingBudget"]
    with vllm_server(*flags, model=folder) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

        def complete(ids, max_tokens, **fields):
            options = {"temperature": 0, "extra_body": {"return_token_ids": True, "vllm_xargs": fields}}
            reply = client.completions.create(model=MODEL_NAME, prompt=ids, max_tokens=max_tokens, **options)
            return reply.choices[0].token_ids

        yield complete


def test_two_ranks_cut_each_request_exactly_and_alike(complete):
    budgets = [3, 0]
    with ThreadPoolExecutor(len(budgets)) as pool:
        outputs = list(
            pool.map(lambda budget: complete(prompt(), 14, thinking_budget=budget, answer_tokens=2), budgets)
        )
    assert [(len(split(ids).thought), bool(split(ids).answer)) for ids in outputs] == [(each, True) for each in budgets]

    # A rank that had not forced the close would have cached other tokens, and the answer would not follow from these.
    ids = outputs[0]
    closed = next(n for n in range(len(ids)) if tokenizer().decode(ids[:n]).endswith("</think>\n\n"))
    assert complete(prompt() + ids[: closed + 1], len(ids) - closed - 1) == ids[closed + 1 :]
