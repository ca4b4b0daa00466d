"""Requests, histories, prompts, calls, chunks and events, as plain data."""
