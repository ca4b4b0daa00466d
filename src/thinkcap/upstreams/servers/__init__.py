"""Each kind of server, and what is learned of it."""
