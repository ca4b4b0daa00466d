"""Loads a model in the engine that its files call for. Internal."""

from pathlib import Path

from thinkcap.engines._shared.runner import Runner


def load_runner(model: str) -> Runner:
    path = Path(model).expanduser()
    if path.is_file():
        from thinkcap.engines.llama_cpp.runner import LlamaCppRunner

        return LlamaCppRunner(path)
    if (path / "genai_config.json").is_file():
        from thinkcap.engines.onnxruntime_genai.runner import OnnxRunner

        return OnnxRunner(path)
    from thinkcap.engines.transformers.runner import TransformersRunner

    return TransformersRunner(model)
