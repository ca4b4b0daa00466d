"""One adapter for each engine. Each translates the core's directives and decides nothing."""
