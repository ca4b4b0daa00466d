"""The budget as a generation loop for ONNX Runtime GenAI, which has no processor callback."""

from thinkcap.engines.onnxruntime_genai.budget import ThinkingBudget

__all__ = ["ThinkingBudget"]
