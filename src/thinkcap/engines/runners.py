"""Loads a model in the engine that its files call for. Internal."""

from thinkcap.engines._shared.runner import Runner


def load_runner(model: str) -> Runner:
    from thinkcap.engines.transformers.runner import TransformersRunner

    return TransformersRunner(model)
