"""How a model writes tool calls, learned from its chat template, and how they are read and repaired.

`samples` renders calls, `derive` turns them into a `CallFormat`, and `detect` trusts that only after a round trip.
`reader` tells calls from prose, and leaves a call's body to `json_body` or `tagged_body`.
`repair` decides whether each call is sent, held back or written again. It has `validation` check the arguments against
the tool's schema, and `outgoing_call` remember what the client has seen.
"""
