"""The rule, written once. No I/O, clock, torch or engine. Internal: see docs/design.md."""
