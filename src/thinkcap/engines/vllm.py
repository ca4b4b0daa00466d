"""The budget inside vLLM: `vllm serve MODEL --logits-processors thinkcap.engines.vllm:ThinkingBudget`."""

from functools import cached_property
from typing import Any

import torch

from thinkcap.core import UNLIMITED, BudgetError, Machine, MissingExtraError, Policy
from thinkcap.engines._shared.batch import Batch, Rows, make_batch
from thinkcap.engines._shared.plugin import BUDGET, Settings, fits, is_explicit, request_machine, signed
from thinkcap.formats.hub import declared_eos

try:
    from vllm.tokenizers import cached_tokenizer_from_config
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor
except ImportError as error:
    raise MissingExtraError("this plug-in needs vLLM 0.31 or later; get it with: pip install -U vllm") from error

__all__ = ["ThinkingBudget"]


class ThinkingBudget(LogitsProcessor):  # type: ignore[misc]
    """A logits processor for the V2 model runner. vLLM makes it and calls it.

    A request gives `thinking_budget` in `vllm_xargs`, which is `SamplingParams.extra_args` offline.
    """

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        model = vllm_config.model_config
        with signed():
            _check_server(vllm_config)
            self._settings = Settings.from_environment()
            eos_token_ids = declared_eos([model.hf_config.to_dict(), model.try_get_generation_config()])
            self._machine = self._settings.compile(
                cached_tokenizer_from_config(model), eos_token_ids, req_states.vocab_size
            )
            self._most_drafts, self._requests = vllm_config.num_speculative_tokens, req_states
            self._warm_batch()

        self._context_tokens = model.max_model_len
        self._arrivals: dict[int, tuple[Machine, int, bool]] = {}

    @cached_property
    def _batch(self) -> Batch:
        """vLLM 0.32 runs `__init__` in the weights' memory pool, which sleep at level 2 wipes, so this comes later."""
        return self._warm_batch()

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        """Runs in the API process, which shows it neither the model nor the prompt."""
        with signed():
            policy = _policy(Settings.from_environment(), sampling_params)
            if policy is None or not is_explicit(sampling_params.extra_args or {}):
                return
            if sampling_params.allowed_token_ids:
                raise BudgetError(f"allowed_token_ids may rule out the close of a thought; drop it or {BUDGET}")
            max_tokens = sampling_params.max_tokens or UNLIMITED
            if max_tokens <= policy.reserve(max_tokens):
                raise BudgetError(
                    f"max_tokens is {max_tokens}, which leaves nothing beside the answer's "
                    f"{policy.reserve(max_tokens)}; raise max_tokens or lower answer_tokens"
                )

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._batch.remove_request(req_idx)
        self._arrivals.pop(req_idx, None)
        policy = _policy(self._settings, sampling_params)
        if policy is None:
            return False
        constrained = sampling_params.structured_outputs is not None or bool(sampling_params.allowed_token_ids)
        machine = request_machine(self._machine, policy, constrained)
        context_left = self._context_tokens - int(self._requests.prompt_len.np[req_idx])
        max_tokens = min(sampling_params.max_tokens or context_left, context_left)
        if not is_explicit(sampling_params.extra_args or {}) and not fits(machine, max_tokens):
            return False
        self._arrivals[req_idx] = machine, max_tokens, constrained
        return True

    def apply_staged_writes(self) -> None:
        """The arrivals' tokens can now be read. This is the only time that anything is read from the device."""
        requests = self._requests
        for slot, (machine, max_tokens, constrained) in self._arrivals.items():
            prompt_length, length = int(requests.prompt_len.np[slot]), int(requests.prefill_len.np[slot])
            tokens = requests.all_token_ids.gpu[slot, :length].cpu().numpy()
            state = machine.start(tokens[:prompt_length], max_tokens)
            state = machine.replay(state, tokens[prompt_length:].tolist())  # What it wrote before a preemption.
            self._batch.add_request(slot, state.cursor, length, constrained, machine.policy.confidence_margin)
        self._arrivals.clear()

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        if self._batch.has_any(request_slots := ctx.idx_mapping_np.tolist()):
            depth = self._most_drafts and min(logits.shape[0] - len(request_slots), self._most_drafts)
            self._batch.steer(logits, Rows(ctx.expanded_idx_mapping, ctx.input_ids, ctx.pos, depth))
        return logits

    def _warm_batch(self) -> Batch:
        """A padding row, of the types that vLLM uses, compiles the kernels before any request has to wait for that."""
        width, device = self._requests.vocab_size, self._requests.device
        batch = make_batch(self._machine, device, self._requests.max_num_reqs, ring=self._most_drafts + 2)
        padding = torch.full((1,), -1, dtype=torch.int64, device=device)
        rows = Rows(slots=padding, tokens=padding.int(), positions=torch.zeros_like(padding), depth=0)
        batch.steer(torch.zeros(1, width, dtype=torch.float32, device=device), rows)
        return batch


def _check_server(vllm_config: Any) -> None:
    if getattr(vllm_config.parallel_config, "enable_batch_sharded_sampling", False):
        raise BudgetError("each rank would see only some of a request's steps; drop --enable-batch-sharded-sampling")
    if getattr(vllm_config.model_config, "is_diffusion", False):
        raise BudgetError("a diffusion model does not write from left to right; serve it without this plug-in")


def _policy(settings: Settings, sampling_params: Any) -> Policy | None:
    fields = sampling_params.extra_args or {}
    policy = settings.policy(fields)
    if sampling_params.max_tokens == 1 and "kv_transfer_params" in fields:
        return None  # The prefill half of a disaggregated request. The decode half keeps the budget.
    native = sampling_params.thinking_token_budget
    if policy is None or native is None or native < 0:
        return policy
    # vLLM's own cap would overrule ours, so we aim for its number too. It also outranks the operator's default.
    budget = native if fields.get(BUDGET) is None else min(policy.ceiling, native)
    return settings.policy({**fields, BUDGET: budget})
