"""Reasons to close a thought early that its tokens alone do not show."""
