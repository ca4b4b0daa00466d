"""The budget as a logits processor for llama-cpp-python."""

from thinkcap.engines.llama_cpp.processor import ThinkingBudget

__all__ = ["ThinkingBudget"]
