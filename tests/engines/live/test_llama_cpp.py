"""llama-cpp-python with real weights."""

from itertools import islice

import llama_cpp
import pytest
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from thinkcap import BudgetError
from thinkcap.engines.llama_cpp import ThinkingBudget
from thinkcap.formats.gguf import from_gguf

from support.cached import built, thinkcap_run
from support.savings import check_penalty_and_prefix
from support.servers import FLOAT32_THINKER
from support.trials import check_trials_leave_no_trace

MODEL = built("llama_cpp", FLOAT32_THINKER)
VOCABULARIES = sorted(MODEL.parent.glob("llama_cpp_python-*/vendor/llama.cpp/models/ggml-vocab-*.gguf"))
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
PROMPT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n<think>\n"


def load(**settings):
    cache = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    return llama_cpp.Llama(str(MODEL), n_threads=1, n_threads_batch=1, verbose=False, **cache, **settings)


@pytest.fixture(scope="module")
def llm():
    return load(n_ctx=512)


def generate(llm, cap, prompt=PROMPT, temp=0, before=()):
    ids = llm.tokenize(prompt.encode(), add_bos=False, special=True)
    return llm.generate(ids, temp=temp, logits_processor=[*before, cap] if cap else None)


def test_the_thought_is_cut_and_the_answer_follows(llm):
    cap = ThinkingBudget(llm, 8, max_tokens=32)
    response = cap.result(generate(llm, cap))
    assert (response.report.reasoning_tokens, response.report.closed_by) == (8, "budget")
    assert response.reasoning == llm.detokenize(list(islice(generate(llm, None), 8))).decode().strip()
    assert response.content.strip() and "think>" not in response.content


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions_with_one_object(llm, stream):
    cap = ThinkingBudget(llm, 8, max_tokens=24)
    expected = cap.result(generate(llm, cap))
    reply = llm.create_chat_completion(QUESTION, max_tokens=24, temperature=0, logits_processor=[cap], stream=stream)
    parts = [chunk["choices"][0]["delta"] for chunk in reply] if stream else [reply["choices"][0]["message"]]
    thought, answer = "".join(part.get("content", "") for part in parts).split("\n</think>\n\n")
    assert (thought.strip(), answer.strip()) == (expected.reasoning, expected.content.strip())


@pytest.mark.parametrize("seed", range(3))
def test_sampling_with_top_k_still_closes(llm, seed):
    llm.set_seed(seed)
    cap = ThinkingBudget(llm, 6, max_tokens=20)
    response = cap.result(generate(llm, cap, temp=1.2))
    assert response.report.reasoning_tokens <= 6 and response.report.closed_by and response.content.strip()


def test_no_token_at_which_llama_cpp_stops_ends_a_thought(llm):
    stops = [token for token in range(llm.n_vocab()) if llama_cpp.llama_vocab_is_eog(llm._model.vocab, token)]

    def wants_to_stop(_, scores):
        scores[stops] += 100
        return scores

    cap = ThinkingBudget(llm, 6, max_tokens=20)
    response = cap.result(generate(llm, cap, before=[wants_to_stop]))
    assert len(stops) > 1 and response.content.strip() and response.report.eos_token_id in stops


def test_the_context_bounds_the_budget():
    llm = load(n_ctx=256)
    cap = ThinkingBudget(llm)
    response = cap.result(generate(llm, cap, PROMPT.replace("Why", "so " * 200 + "Why")))
    assert response.report.budget < 30 and response.content.strip()


def test_a_draft_model_is_refused():
    with pytest.raises(BudgetError, match="draft_model"):
        ThinkingBudget(load(draft_model=LlamaPromptLookupDecoding()), 8)


@pytest.mark.parametrize("path", [MODEL, *VOCABULARIES], ids=lambda path: path.stem)
def test_the_eos_set_read_from_a_file_is_that_of_llama_cpp(path):
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), params)
    vocabulary = llama_cpp.llama_model_get_vocab(model)
    tokens = range(llama_cpp.llama_vocab_n_tokens(vocabulary))
    stops = {token for token in tokens if llama_cpp.llama_vocab_is_eog(vocabulary, token)}
    llama_cpp.llama_model_free(model)
    assert from_gguf(path).eos_token_ids == stops


def test_token_bytes_are_those_of_llama_cpp(llm):
    pieces = [llm.detokenize([token], special=True) for token in range(llm.n_vocab())]
    pairs = zip(from_gguf(MODEL).vocabulary.pieces, pieces, strict=True)
    # llama-cpp-python cuts off a token of over 32 bytes.
    assert [(ours, theirs) for ours, theirs in pairs if ours != theirs and len(ours) <= 32] == []


def test_run_takes_a_quantized_gguf_file():
    reply = thinkcap_run(
        built("llama_cpp", "thinker.gguf"), "--budget", "8", "--max-tokens", "32", "--temperature", "0"
    )
    assert reply["report"]["reasoning_tokens"] == 8 and reply["content"].strip()


def test_the_embedded_engine_makes_trials_from_its_cache(caplog):
    check_trials_leave_no_trace(MODEL, caplog)


def test_the_options_that_save_tokens():
    check_penalty_and_prefix(str(MODEL))
