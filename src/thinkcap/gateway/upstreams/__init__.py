"""Servers, and the engine in this process. Each translates calls and decides nothing."""
