"""The budget as a logits processor for TensorRT-LLM, in place of its own. TensorRT-LLM itself is never imported."""

from thinkcap.engines._shared.extras import require

require("transformers", "torch")

from thinkcap.engines.tensorrt_llm.attach import add_thinking_budget_logits_processor  # noqa: E402
from thinkcap.engines.tensorrt_llm.processor import ThinkingBudgetLogitsProcessor  # noqa: E402

__all__ = ["ThinkingBudgetLogitsProcessor", "add_thinking_budget_logits_processor"]
