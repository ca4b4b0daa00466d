"""Workers, the log and the metrics."""
