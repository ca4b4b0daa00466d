"""Client APIs. Each is a translation to the one request type and from the one stream of events."""

from thinkcap.gateway.dialects.anthropic.reply import CountMessages, Messages
from thinkcap.gateway.dialects.base import Dialect
from thinkcap.gateway.dialects.ollama.reply import OllamaChat, OllamaGenerate
from thinkcap.gateway.dialects.openai.chat import Chat
from thinkcap.gateway.dialects.openai.completions import Completions
from thinkcap.gateway.dialects.responses.reply import CountResponses, Responses

ROUTES: dict[str, type[Dialect]] = {
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
    "/chat/completions": Chat,
    "/completions": Completions,
    "/messages": Messages,
    "/messages/count_tokens": CountMessages,
    "/responses": Responses,
    "/responses/input_tokens": CountResponses,
}
