"""A `rollout_func` for TRL's `GRPOTrainer`."""

from collections.abc import Callable, Sequence
from math import nan
from typing import TYPE_CHECKING, Any

from thinkcap.client.keywords import BudgetKeywords
from thinkcap.client.sync_client import Client
from thinkcap.core import Response, ThinkcapError, Token, pick_options, refusal

if TYPE_CHECKING:
    from typing_extensions import Unpack


def rollout_func(
    client: Client | None = None, **options: "Unpack[BudgetKeywords]"
) -> Callable[[list[Any], Any], dict[str, list[Any]]]:
    """Rollouts that leave room for an answer, with the forced tokens masked out of the loss.

    They come from `client`, or else from the model in training. The length and the sampling are the trainer's. A
    reward function gets each rollout's `Response` in its `thinkcap` argument.
    """
    picked = pick_options(options)

    def rollouts(prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """The trainer has already repeated each prompt `num_generations` times."""
        if getattr(trainer, "tools", None):  # An environment's methods are among them.
            raise refusal(
                "tools",
                "cannot be used with rollout_func: TRL would train on the forced tokens, and generate with no budget "
                "after a tool's result. Leave out `tools` and any `environment_factory` that has tools, or the budget",
            )
        if client is None:
            from thinkcap.training.in_process import generate

            return _columns(generate(prompts, trainer, picked))
        return _columns(_ask(client, prompts, trainer.args, picked))

    return rollouts


def _ask(client: Client, prompts: list[Any], config: Any, options: dict[str, Any]) -> list[Response]:
    if any(isinstance(prompt, str) for prompt in prompts):
        raise refusal("prompts", "must be lists of messages, since a server applies the chat template")
    contents = (message.get("content") for prompt in prompts for message in prompt)
    if any(part["type"] != "text" for content in contents if isinstance(content, list) for part in content):
        raise refusal("prompts", "must be text alone for a server; leave the client out to train on images")
    for name in ("generation_kwargs", "vllm_structured_outputs_regex"):
        if getattr(config, name, None):
            raise refusal(name, "would not reach the server; leave it out, or leave the client out")
    penalty = {} if config.repetition_penalty == 1 else {"repetition_penalty": config.repetition_penalty}
    replies = client.batch(
        prompts,
        concurrency=len(prompts),
        progress=False,
        max_tokens=config.max_completion_length,
        logprobs=True,
        # All are sent, since a server's own defaults would narrow the distribution.
        temperature=config.temperature,
        top_p=config.top_p,
        top_k=config.top_k or -1,
        min_p=config.min_p or 0,
        chat_template_kwargs=config.chat_template_kwargs,
        extra_body=penalty,
        **options,
    )
    responses: list[Response] = []
    for reply in replies:
        if isinstance(reply, ThinkcapError):
            raise reply
        if not reply.prompt_ids:
            raise refusal("client", "must be steering a server that takes token ids, as llama.cpp, vLLM and SGLang do")
        responses.append(reply)
    return responses


def _columns(responses: Sequence[Response]) -> dict[str, list[Any]]:
    return {
        "prompt_ids": [response.prompt_ids for response in responses],
        "completion_ids": [[token.id for token in response.tokens] for response in responses],
        "logprobs": [[*map(_logprob, response.tokens)] for response in responses],
        "env_mask": [[int(not token.forced) for token in response.tokens] for response in responses],
        "thinkcap": [*responses],
    }


def _logprob(token: Token) -> float:
    """TRL leaves a NaN out of its importance ratio."""
    return 0.0 if token.forced else nan if token.logprob is None else token.logprob
