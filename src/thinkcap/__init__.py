"""One thinking budget for reasoning LLMs. The adapters are in `thinkcap.engines`; none is imported here."""

from thinkcap.core import BudgetError, ClosedBy, FormatError, ModelError, Report, Response, ThinkcapError

__all__ = ["BudgetError", "ClosedBy", "FormatError", "ModelError", "Report", "Response", "ThinkcapError"]
