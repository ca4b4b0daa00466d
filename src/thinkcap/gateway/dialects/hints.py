"""Request fields that an open model's server ignores. They are taken, and kept from upstreams that refuse them."""

from thinkcap.chat.request import Json

_HINTS = {
    # OpenAI's: where a request runs, how it is cached, padded or sped up, and settings that only its own models read.
    *("prompt_cache_options", "prompt_cache_retention", "storage_routing", "access_programs", "client_metadata"),
    *("stream_options", "background_options", "prediction", "verbosity", "max_tool_calls", "image"),
    # Anthropic's: where and for how long it runs, and how it is cached and billed.
    *("cache_control", "inference_geo", "speed", "billing_policy", "diagnostics", "server_timeout_minutes"),
    *("fallback_credit_token", "user_profile_id", "workspace_id", "betas", "anthropic_beta", "anthropic_version"),
    # Services that only those two vendors run.
    *("context_management", "moderation", "container", "mcp_servers"),
    *("compaction", "thread", "resumption", "fallbacks"),
}
# Clients fill in these defaults unasked.
_DEFAULTS: dict[str, list[object]] = {
    "response_format": [{"type": "text"}, {}],
    "best_of": [1],
    "modalities": [["text"]],
    "logit_bias": [{}],
    "echo": [False],
    "suffix": [""],
}


def without_hints(fields: Json, *own: str) -> Json:
    """`own` are one dialect's hints, whose names mean something else in a chat request."""
    hints = _HINTS.union(own)
    return {
        name: value for name, value in fields.items() if name not in hints and value not in _DEFAULTS.get(name, [None])
    }
