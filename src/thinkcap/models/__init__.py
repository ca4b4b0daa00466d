"""A served model: its format, its tool calls, what its template takes, and its names."""
