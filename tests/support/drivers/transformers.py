import torch

from thinkcap.engines.transformers import ThinkingBudget


def play(tokenizer, prompt_ids, script, budget, max_tokens, **options):
    cap = ThinkingBudget(tokenizer, budget, max_tokens=max_tokens, **options)
    while script.goes_on(max_tokens):
        scores = cap(torch.tensor([prompt_ids + script.output]), torch.from_numpy(script.scores())[None])
        script.choose(scores[0].numpy())
    return cap.results([prompt_ids + script.output])[0]
