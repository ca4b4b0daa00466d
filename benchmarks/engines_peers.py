"""For `engines.py`: each peer's own class and thinkcap's, set before the same requests as their engine would."""

import weakref
from array import array
from math import inf
from types import SimpleNamespace

import numpy as np
import torch

from thinkcap.engines._shared.plugin import Settings

THOUGHT_TOKENS = 256  # Already written. SGLang's processor searches back through these, so few are kind to it.
MAX_TOKENS = 8192


class Scene:
    """A batch of requests, each `context` tokens long and in thought. If `forcing`, every budget is spent.

    Each request has a row for its latest token, and one for each of its `drafts`, which are all rejected.
    """

    def __init__(self, tokenizer, width, device, batch, context, forcing, drafts=0):
        self.drafts, self.rows = drafts, batch * (1 + drafts)
        self.tokenizer, self.width, self.device, self.batch, self.forcing = tokenizer, width, device, batch, forcing
        self.budget = THOUGHT_TOKENS // 2 if forcing else 4096
        self._random = np.random.default_rng(0)
        self._words = [
            token for text, token in tokenizer.get_vocab().items() if text[1:].isascii() and text[1:].isalpha()
        ]
        self._words = np.sort([token for token in self._words if token > 1000])
        turn = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n")
        self.prompt = self._draw(context - THOUGHT_TOKENS - len(turn)) + turn
        self.thought = self._draw(THOUGHT_TOKENS)

    def next_tokens(self):
        """Words even where the close was forced, so that a forcing scene stays one."""
        return [self._draw(1 + self.drafts) for _ in range(self.batch)]

    def check(self, logits, fresh, bans_eos):
        """Neither side may skip its work."""
        if self.forcing:
            assert set(logits.argmax(1).tolist()) <= set(self.tokenizer.encode("\n</think>"))
        else:
            assert torch.equal(logits[:, :1000], fresh[:, :1000])
            assert bool((logits[:, self.tokenizer.eos_token_id] == -inf).all()) == bans_eos

    def _draw(self, count):
        return self._random.choice(self._words, count).tolist()


class VllmArena:
    """`CPUThinkingBudgetState`, or the Triton `ThinkingBudgetState` on an accelerator or if `kernels` is set."""

    def __init__(self, scene, kernels=False):
        from vllm import SamplingParams

        from thinkcap.engines.vllm import ThinkingBudget

        self._scene, history = scene, scene.prompt + scene.thought
        self._length, self._kernels = len(history), kernels or scene.device.type != "cpu"
        self._tokens = torch.zeros(scene.batch, len(history) + MAX_TOKENS, dtype=torch.int32, device=scene.device)
        self._tokens[:, : len(history)] = torch.tensor(history)
        self._lengths = torch.full((scene.batch,), len(history), dtype=torch.int32, device=scene.device)
        states = SimpleNamespace(
            device=scene.device,
            max_num_reqs=scene.batch,
            vocab_size=scene.width,
            all_token_ids=SimpleNamespace(gpu=self._tokens),
            total_len=SimpleNamespace(gpu=self._lengths),
            prompt_len=SimpleNamespace(np=np.full(scene.batch, len(scene.prompt))),
            prefill_len=SimpleNamespace(np=np.full(scene.batch, len(history))),
        )
        self._peer, self._ours = self._native(states), ThinkingBudget(self._config(), states)
        theirs = SamplingParams(max_tokens=MAX_TOKENS, thinking_token_budget=scene.budget)
        ours = SamplingParams(max_tokens=MAX_TOKENS, extra_args={"thinking_budget": scene.budget})
        for slot in range(scene.batch):
            self._peer.add_request(slot, theirs)
            self._ours.add_request(slot, ours)
        self._ours.apply_staged_writes()
        if self._kernels:
            self._peer.apply_staged_writes()

    def decode(self, tokens):
        from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

        inputs = torch.tensor(tokens, dtype=torch.int32, device=self._scene.device)
        self._tokens[:, self._length] = inputs[:, 0]
        self._length += 1
        self._lengths += 1
        slots, depths = (torch.arange(count, device=inputs.device) for count in inputs.shape)
        row_slots, row_depths = torch.cartesian_prod(slots, depths).T.contiguous()
        self._context = LogitsContext(
            expanded_idx_mapping=row_slots,
            idx_mapping=slots,
            idx_mapping_np=slots.cpu().numpy(),
            expanded_local_pos=row_depths.int(),
            input_ids=inputs.flatten(),
            pos=row_depths + self._length - 1,
            seq_lens_upper_bound_np=np.full(len(tokens), self._length),
        )

    def peer(self, logits):
        self._peer.apply(logits, self._context)

    def thinkcap(self, logits):
        self._ours.apply(logits, self._context)

    def _native(self, states):
        start, end = map(self._scene.tokenizer.encode, ("<think>", "</think>"))
        markers = SimpleNamespace(
            reasoning_start_token_ids=start, reasoning_end_token_ids=end, natural_reasoning_end_token_ids=end
        )
        if self._kernels:
            if states.device.type == "cpu":
                import vllm.v1.worker.cpu.shm  # noqa: F401 (vLLM's stand-ins for pinned memory.)
            from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState

            return ThinkingBudgetState(states, markers)
        from vllm.v1.worker.cpu.sampler import CPUThinkingBudgetState

        dense = {"all_token_ids": self._tokens, "total_len": self._lengths}
        return CPUThinkingBudgetState(SimpleNamespace(**vars(states) | dense), markers)

    def _config(self):
        from transformers import AutoConfig

        folder = self._scene.tokenizer.name_or_path
        model = SimpleNamespace(
            model=folder,
            tokenizer=folder,
            tokenizer_mode="auto",
            tokenizer_revision=None,
            runner_type="generate",
            skip_tokenizer_init=False,
            trust_remote_code=False,
            hf_config=AutoConfig.from_pretrained(folder),
            try_get_generation_config=dict,
            max_model_len=self._tokens.shape[1],
        )
        return SimpleNamespace(model_config=model, parallel_config=None, num_speculative_tokens=self._scene.drafts)


class _Req:
    """The fields of SGLang's `Req` that either side reads, with their real types."""

    def __init__(self, prompt, thought):
        self.origin_input_ids, self.output_ids, self.grammar = prompt, array("q", thought), None
        self.sampling_params = SimpleNamespace(max_new_tokens=MAX_TOKENS)


class SglangArena:
    """`ThinkingBudgetLogitProcessor`, under overlap scheduling: each row has one uncommitted token."""

    def __init__(self, scene):
        from sglang.srt.sampling.custom_logit_processor import ThinkingBudgetLogitProcessor

        from thinkcap.engines.sglang.admission import TICKET
        from thinkcap.engines.sglang.processor import Processor

        class Native(ThinkingBudgetLogitProcessor):
            THINKING_START_TOKEN_ID, THINKING_END_TOKEN_ID, NEW_LINE_TOKEN_ID = scene.tokenizer.encode(
                "<think></think>\n"
            )

        self._peer, self._ours = Native(), Processor(Settings().compile(scene.tokenizer, None))
        self._fields = {"thinking_budget": scene.budget, TICKET: {"budget": scene.budget, "max_tokens": MAX_TOKENS}}
        prompt = array("q", scene.prompt)
        self._requests = [_Req(prompt, scene.thought) for _ in range(scene.batch)]
        self._rows, self._drafts = [], scene.drafts

    def decode(self, tokens):
        for row in self._rows[:: 1 + self._drafts]:
            row["__req__"].output_ids.extend(row["__uncommitted_output_ids__"])
        self._rows = [
            {**self._fields, "__req__": weakref.proxy(request), "__uncommitted_output_ids__": own[: depth + 1]}
            for request, own in zip(self._requests, tokens, strict=True)
            for depth in range(len(own))
        ]

    def peer(self, logits):
        self._peer(logits, self._rows)

    def thinkcap(self, logits):
        self._ours(logits, self._rows)


ARENAS = {"vllm": VllmArena, "sglang": SglangArena}
