"""A sweep over real weights in this process, whose engine forces a close within its call."""

import asyncio
from itertools import product

from thinkcap import AsyncClient
from thinkcap.tuning.questions import Question
from thinkcap.tuning.results import Results, Setup
from thinkcap.tuning.settings import Setting
from thinkcap.tuning.sweep import Sweep

from support.thinker import thinker_folder


def test_each_setting_gets_what_a_client_would_get(tmp_path):
    questions = [Question(text, "4", 0) for text in ("What is 2 + 2? Give only the number.", "Why is the sky blue?")]
    # On the first question the model ends its turn inside the thought, which a budget does not let it do.
    compared = [Setting(20), Setting(32, brevity="Be brief.", prefix="It is")]
    settings = [compared[0], Setting(-1, brevity="Be brief."), compared[1]]

    async def compare():
        async with AsyncClient(thinker_folder()) as client:
            upstream = await client.connect()
            model = await upstream.model(None)
            setup = Setup(model.name, 56, None, 0, None)
            sweep = Sweep(upstream, model, setup, settings, Results(tmp_path / "results.jsonl", setup))
            await sweep.run(questions, 1)
            for question, setting in product(questions, compared):
                [outcome] = sweep.outcomes([question], setting)
                reply = await client.chat(question.prompt, max_tokens=56, temperature=0, **setting.options)
                assert (outcome.content, outcome.closed_by) == (reply.content, reply.report.closed_by)
            # This model never closes a thought by itself.
            assert not any(model.format.table.end_first_id in each.tokens for each in sweep.results.thoughts.values())

    asyncio.run(compare())
