"""`thinkcap tune`: accuracy against budget, on the user's own questions. Nothing here is public API."""
