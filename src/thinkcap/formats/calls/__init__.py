"""How a model writes tool calls, learned from its own files and read by transformers' response parser."""
