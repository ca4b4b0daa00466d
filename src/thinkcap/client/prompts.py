"""A request's prompt, as its upstream renders it."""

import asyncio
from itertools import dropwhile

from thinkcap.chat.generation import Prompt, TextPrompt, TokenPrompt
from thinkcap.formats.long_text import encode_in_slices
from thinkcap.formats.prompt_limit import prompt_limit
from thinkcap.models.tool_choice import as_prompted
from thinkcap.session.open_thought import before_thought, open_thought, thought_text
from thinkcap.session.plan import Plan
from thinkcap.upstreams.base import Upstream


async def chat_prompt(upstream: Upstream, plan: Plan) -> Prompt:
    if not open_thought(plan.request):
        return await upstream.chat_prompt(plan.model, as_prompted(plan.request))
    prompt = await upstream.chat_prompt(plan.model, as_prompted(before_thought(plan)))
    text, vocabulary = thought_text(plan, prompt.last_ids), plan.model.format.files.vocabulary
    if isinstance(prompt, TextPrompt):
        with prompt_limit(plan.model.context_tokens):
            ids = await asyncio.to_thread(encode_in_slices, lambda part: vocabulary.encode(part.encode()), text)
    else:
        ids = _as_written(plan, await upstream.encode(plan.model, text), text)
    return prompt.extended(ids, text)


async def raw_prompt(upstream: Upstream, plan: Plan, given: str | list[int]) -> Prompt:
    prompt = await upstream.raw_prompt(plan.model, given)
    is_exact = plan.request.prompt_fields.get("add_special_tokens") is False
    if is_exact and isinstance(given, str) and isinstance(prompt, TokenPrompt):
        return TokenPrompt(_as_written(plan, prompt, given))
    return prompt


def _as_written(plan: Plan, encoded: Prompt, text: str) -> list[int]:
    """The upstream has the real tokenizer, but takes a text for a whole prompt and may put a BOS before it."""
    vocabulary, data = plan.model.format.files.vocabulary, text.encode()
    ids = [*dropwhile(lambda n: n in vocabulary.special and not data.startswith(vocabulary.piece(n)), encoded.last_ids)]
    # If the text begins with its own BOS, the upstream's is a second one.
    return ids[1:] if ids[1:2] == ids[:1] and not data.startswith(b"".join(map(vocabulary.piece, ids[:2]))) else ids
