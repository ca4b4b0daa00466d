"""The lists of models, where an upstream's own will not do: with every upstream's, the aliases, and only a key's."""

from thinkcap.chat.request import Json
from thinkcap.client.pool import Pool
from thinkcap.gateway.context import RequestContext
from thinkcap.gateway.dialects.ollama.reply import timestamp
from thinkcap.gateway.routes import ollama_models
from thinkcap.models.names import ByName, names_on

_LAST_SECOND = 253_402_300_799  # Of the year 9999.


async def own_listing(context: RequestContext, pool: Pool) -> Json | None:
    """None if the request is for something else, or the upstream can answer it."""
    http, route, config = context.http, context.route, context.settings.config
    if http.method != "GET":
        return None
    for_anthropic, is_held = "Anthropic-Version" in http.headers, context.key.models is not None
    differs = len(pool.all) > 1 or config.aliases or is_held
    if route in ollama_models.LISTS and differs:
        entries = (await ollama_models.listing(pool, route))["models"]
        shown = _shown(context, [entry | {"id": entry["name"]} for entry in entries])
        named = (entry | {"name": name, "model": name} for name, entry in shown.items() if entry or route != "/api/ps")
        return {"models": [ollama_models.entry(each["name"]) | each for each in named]}
    if route == "/models" and (differs or for_anthropic or not pool.all[0].http):
        cards = await _cards(context, pool, for_anthropic)
        page = {"has_more": False, "first_id": next(iter(cards), None), "last_id": next(reversed(cards), None)}
        return {"object": "list", "data": [*cards.values()]} | (page if for_anthropic else {})
    name = http.path.partition("/models/")[2]
    if route.startswith("/models/") and (config.alias_named(name) or is_held or for_anthropic):
        return ByName(await _cards(context, pool, for_anthropic)).get(name)
    return None


async def _cards(context: RequestContext, pool: Pool, for_anthropic: bool) -> dict[str, Json]:
    await pool.refresh()
    blank = {"object": "model", "created": 0, "owned_by": "thinkcap"}
    cards = {name: blank | card | {"id": name} for name, card in _shown(context, pool.cards()).items()}
    config = context.settings.config
    models = ByName({name: name for name in cards if not config.alias_named(name)})
    for name, card in cards.items():
        if (alias := config.alias_named(name)) and (parent := models.get(config.aliases[alias].model or "")):
            card["parent"] = parent  # As with an adapter, a client can then tell it from a second model.
    return {name: _anthropics_fields(card) | card for name, card in cards.items()} if for_anthropic else cards


def _shown(context: RequestContext, cards: list[Json]) -> dict[str, Json]:
    """Each name that the key may use, with the other fields of its model's card if a server lists that."""
    config, by_name = context.settings.config, ByName({name: card for card in cards for name in names_on(card)})
    names = [*(card["id"] for card in cards), *config.aliases] if context.key.models is None else context.key.models
    shown = {}
    for name in names:
        alias = config.alias_named(name)
        card = by_name.get(config.aliases[alias].model or "" if alias else name) or {}
        left_out = ("id", "aliases") if alias or context.key.models else ("id",)
        shown[name] = {field: value for field, value in card.items() if field not in left_out}
    return shown


def _anthropics_fields(card: Json) -> Json:
    created = card["created"] if isinstance(card["created"], int) and 0 <= card["created"] <= _LAST_SECOND else 0
    return {"type": "model", "display_name": card["id"], "created_at": timestamp(created)}
