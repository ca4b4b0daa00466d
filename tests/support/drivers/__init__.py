"""One module for each adapter, which plays a scripted model through it the way its engine would.

Each has `play(tokenizer, prompt_ids, script, budget, max_tokens, **options)`, and may have `EXEMPT`, which maps the
name of a conformance case to the documented reason why the engine cannot keep it.
"""
