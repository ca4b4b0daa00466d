"""vLLM as an accelerator without Triton runs it: on torch tensors, with speculation and a chunked prefill."""

from ..fakes.vllm import Runner, sampling_params
from ..plugins import environment, request_fields


def play(tokenizer, prompt_ids, script, budget, max_tokens, message=None, **options):
    with environment(message=message, backend="torch"):
        runner = Runner(tokenizer, drafts=3, prefill_chunk=16)
    runner.admit(prompt_ids, script, sampling_params(max_tokens, **request_fields(budget, **options)))
    runner.run()
