"""How a model writes tool calls, learned from its chat template, and a reader for them.

`samples` renders calls, `derive` turns them into a `CallFormat`, and `detect` trusts that only after a round trip.
`reader` tells calls from prose, and leaves a call's body to `json_body` or `tagged_body`.
`validation` checks a call's arguments against its tool's schema.
"""
