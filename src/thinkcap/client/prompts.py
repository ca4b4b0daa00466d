"""A chat's prompt, as its upstream renders it."""

import asyncio
from itertools import dropwhile

from thinkcap.chat.generation import Prompt, TextPrompt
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
        # The upstream has the real tokenizer, but takes the text for a whole prompt and may put a BOS before it.
        spelled, data = (await upstream.encode(plan.model, text)).last_ids, text.encode()
        ids = [*dropwhile(lambda n: n in vocabulary.special and not data.startswith(vocabulary.piece(n)), spelled)]
    return prompt.extended(ids, text)
