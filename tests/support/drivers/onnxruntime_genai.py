from thinkcap.engines.onnxruntime_genai import ThinkingBudget

from ..fakes import onnxruntime_genai as og
from ..fakes import scores_after


def play(tokenizer, prompt_ids, script, budget, max_tokens, ngram_size=0, **options):
    model = og.Model(
        lambda _, tokens: scores_after(script, tokens[len(prompt_ids) :]),
        [tokenizer.eos_token_id],
        tokenizer.pad_token_id,
    )
    params = og.GeneratorParams(model, ngram_size)
    generator = og.Generator(model, params)
    with og.library():
        cap = ThinkingBudget(tokenizer, budget, model=model, max_tokens=max_tokens, **options)
    (response,) = cap.generate(generator, params, prompt_ids)
    unrecorded = generator.get_next_tokens().tolist() if generator.is_done() else []
    for token in generator.get_sequence(0).tolist()[len(prompt_ids) :] + unrecorded:
        script.accept(token)
    return response
