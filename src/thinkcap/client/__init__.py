"""The public Client, and the one loop that drives a session against an upstream."""
