"""Every error that thinkcap raises on purpose. Each message names the cause and the cure."""


class ThinkcapError(Exception):
    """The base of thinkcap's errors."""


class BudgetError(ThinkcapError, ValueError):
    """An option is invalid, or the budget cannot be enforced on this request."""


class ContextError(BudgetError):
    """The prompt fills the context window."""


class FormatError(ThinkcapError, ValueError):
    """The model's reasoning markers are unknown or unusable."""


class ModelError(ThinkcapError):
    """A model's files, or the engine that runs them, could not be loaded."""


class MissingExtraError(ModelError, ImportError):
    """An optional engine is not installed."""
