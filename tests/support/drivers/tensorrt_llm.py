from thinkcap.engines.tensorrt_llm import add_thinking_budget_logits_processor

from ..fakes.tensorrt_llm import Request, SamplingParams, TokenizerWrapper, sent_to_worker


def play(tokenizer, prompt_ids, script, budget, max_tokens, overlap=False, **options):
    params = SamplingParams(-1 if budget is None else budget, max_tokens)
    add_thinking_budget_logits_processor(
        params, reasoning_parser=None, tokenizer=TokenizerWrapper(tokenizer), **options
    )
    request = Request(sent_to_worker(params.logits_processor), prompt_ids, overlap)
    while script.goes_on(max_tokens):
        script.choose(request.process(script.output, script.scores()))
