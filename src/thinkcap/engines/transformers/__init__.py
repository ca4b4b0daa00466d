"""The budget as a logits processor for transformers' `generate` and `pipeline`."""

from thinkcap.engines._shared.extras import require

require("transformers", "torch")

from thinkcap.engines.transformers.processor import ThinkingBudget  # noqa: E402

__all__ = ["ThinkingBudget"]
