from ..fakes.vllm import Runner, sampling_params
from ..plugins import environment, request_fields


def play(tokenizer, prompt_ids, script, budget, max_tokens, message=None, **options):
    with environment(message=message):
        runner = Runner(tokenizer)
    runner.admit(prompt_ids, script, sampling_params(max_tokens, **request_fields(budget, **options)))
    runner.run()
