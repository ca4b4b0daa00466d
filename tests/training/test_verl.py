"""The agent loop in docs/reference/trainers.md, run by verl's own worker, with no Ray cluster."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from support.cases import CLOSE, ENDLESS
from support.gateway import QUESTION, stand_in
from support.toy import prompt_ids

worker_module = pytest.importorskip("verl.trainer.ppo.v1.agent_loop_tq")
PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "trainers.md").read_text().partition("## verl")[2]


def worker_before(server, folder):
    from hydra import compose, initialize_config_module
    from verl.workers.rollout.llm_server import LLMServerClient

    for language, name in {"python": "budget_loop.py", "yaml": "loops.yaml"}.items():
        (folder / name).write_text(re.search(f"```{language} needs=verl\n(.*?)```", PAGE, re.DOTALL)[1])
    (folder / "config.json").write_text('{"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}')
    settings = [
        f"model.path={folder}",
        f"model.tokenizer_path={server.tokenizer.name_or_path}",
        "rollout.name=vllm",
        "rollout.response_length=40",
        "rollout.calculate_log_probs=true",
        f"rollout.agent.agent_loop_config_path={folder / 'loops.yaml'}",
        "rollout.agent.default_agent_loop=budget",
    ]
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", [f"actor_rollout_ref.{setting}" for setting in settings])
    balancer = SimpleNamespace(
        require_acquire_fields=SimpleNamespace(remote=AsyncMock(return_value=[])),
        require_release_fields=SimpleNamespace(remote=AsyncMock(return_value=[])),
        acquire_server=SimpleNamespace(remote=AsyncMock(return_value=(server.url.removeprefix("http://"), None))),
        release_server=Mock(),
    )
    return worker_module.AgentLoopWorkerTQ.__ray_actor_class__(config, LLMServerClient(config, balancer))


def test_a_rollout_has_what_the_trainer_reads(tmp_path, monkeypatch):
    from verl.utils.tensordict_utils import get_tensordict

    queue = AsyncMock(init=Mock())
    monkeypatch.setattr(worker_module, "tq", queue)
    monkeypatch.syspath_prepend(tmp_path)

    async def roll_out(worker):
        rows = {"raw_prompt": [QUESTION], "uid": ["first"], "index": [0]}
        await worker.generate_sequences(get_tensordict(rows, {"global_steps": 3}))
        await asyncio.gather(*worker.background_tasks)

    with stand_in("vllm") as server:
        server.say(ENDLESS)
        asyncio.run(roll_out(worker_before(server, tmp_path)))
    stored = queue.async_kv_batch_put.call_args.kwargs
    [tag], row = stored["tags"], stored["fields"][0]
    assert (tag["min_global_steps"], tag["max_global_steps"]) == (2, 2)
    assert row["prompts"].tolist() == prompt_ids(server.tokenizer)
    assert server.tokenizer.decode(row["responses"][-5:]) == f"{CLOSE}42<|im_end|>"
    assert row["loss_mask"][-6:].tolist() == [1, 0, 0, 0, 1, 1]
    assert row["rollout_log_probs"][-6:].tolist() == [-0.25, 0, 0, 0, -0.25, -0.25]
