from thinkcap.engines.mlx import ThinkingBudget

from ..fakes import mlx, recorded


def play(tokenizer, prompt_ids, script, budget, max_tokens, **options):
    with mlx.library():
        cap = ThinkingBudget(tokenizer, budget, max_tokens=max_tokens, **options)
    with recorded(script, mlx.generate_step(cap, prompt_ids, script)) as tokens:
        return cap.result(tokens)
