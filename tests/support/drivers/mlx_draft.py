from thinkcap.engines.mlx import ThinkingBudget

from ..fakes import mlx, recorded
from ..script import Script, run_on


def play(tokenizer, prompt_ids, script, budget, max_tokens, **options):
    """The draft model agrees for a while, then tries to stop and to close."""
    with mlx.library():
        cap = ThinkingBudget(tokenizer, budget, max_tokens=max_tokens, prompt=prompt_ids, **options)
    draft = Script(tokenizer, run_on(3) + f"{tokenizer.eos_token}</think>" + run_on())
    with recorded(script, mlx.speculative_generate_step(cap, prompt_ids, script, draft)) as tokens:
        return cap.result(tokens)
