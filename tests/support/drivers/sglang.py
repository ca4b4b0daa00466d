"""SGLang with the overlap scheduler and a tree of drafts."""

from ..fakes.sglang import server
from ..plugins import request_fields


def play(tokenizer, prompt_ids, script, budget, max_tokens, message=None, **options):
    with server(tokenizer, drafts=3, message=message) as sglang:
        sglang.admit(prompt_ids, script, max_tokens, custom_params=request_fields(budget, **options))
        sglang.run()
