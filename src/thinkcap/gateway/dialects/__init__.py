"""Client APIs. Each is a translation to the one request type and from the one stream of events."""

from thinkcap.gateway.dialects.anthropic import CountTokens, Messages
from thinkcap.gateway.dialects.base import Dialect
from thinkcap.gateway.dialects.chat import Chat
from thinkcap.gateway.dialects.completions import Completions
from thinkcap.gateway.dialects.ollama import OllamaChat, OllamaGenerate
from thinkcap.gateway.dialects.responses import Responses

ROUTES: dict[str, type[Dialect]] = {
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
    "/chat/completions": Chat,
    "/completions": Completions,
    "/messages": Messages,
    "/messages/count_tokens": CountTokens,
    "/responses": Responses,
}
