"""One thinking budget for reasoning LLMs. The adapters are in `thinkcap.engines`; none is imported here."""

from thinkcap.core.errors import BudgetError, FormatError, ModelError, ThinkcapError
from thinkcap.core.report import ClosedBy, Report, Response

__all__ = ["BudgetError", "ClosedBy", "FormatError", "ModelError", "Report", "Response", "ThinkcapError"]
