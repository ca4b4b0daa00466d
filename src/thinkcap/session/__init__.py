"""One turn, with no I/O: a request becomes a plan, then calls to make and events to send."""
