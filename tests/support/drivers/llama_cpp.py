from functools import cache

from thinkcap.engines.llama_cpp import ThinkingBudget

from ..fakes import llama_cpp, recorded

_llama_of = cache(llama_cpp.Llama)


def play(tokenizer, prompt_ids, script, budget, max_tokens, **options):
    llm = _llama_of(tokenizer)
    with llama_cpp.library():
        cap = ThinkingBudget(llm, budget, max_tokens=max_tokens, **options)
    llm.script = script
    with recorded(script, llm.generate(prompt_ids, logits_processor=[cap])) as tokens:
        return cap.result(tokens)
