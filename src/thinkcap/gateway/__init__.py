"""The gateway: dialects (client APIs), then a session without I/O, then upstreams. Internal: see docs/design.md."""
