"""The error for a user's files and grader."""

from thinkcap.core import ThinkcapError


class TuneError(ThinkcapError, ValueError):
    """A questions file, a results file or a grader cannot be used."""
