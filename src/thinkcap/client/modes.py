"""Which mode a server gets, and what that costs, for the commands that tell a user."""

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.form import image_part
from thinkcap.chat.request import Json, Request, Thinking
from thinkcap.client.route import Route, choose_chat_way, choose_route
from thinkcap.models.model import Model
from thinkcap.session.plan import make_plan
from thinkcap.upstreams.base import Upstream

COSTS = {
    "steer": "a cut takes a second call, and the server finds its prompt in the cache",
    "delegate": "it takes one call, and the server's own cap decides where the cut falls",
    "chat": "a cut takes a second call with the prompt and the thought, which a host bills again",
    "reask": "a cut takes a second call with thinking off and the thought as notes, which a host bills again",
    "none": "no budget can be kept, so a request that names one is refused",
}
_ANY_BUDGET = BudgetDefaults({"budget": 1024})


async def find_mode(upstream: Upstream, model: Model, with_image: bool = False) -> str:
    """The mode of a chat with a budget. The chat itself is not sent."""
    content: str | list[Json] = [image_part("data:image/png;base64,AA==")] if with_image else "Why?"
    request = Request(model.name, Thinking(), [{"role": "user", "content": content}])
    if choose_route(model, request, _ANY_BUDGET, upstream.capabilities(model)) is Route.STEER:
        return "steer"
    return (await choose_chat_way(upstream, make_plan(model, _ANY_BUDGET, request), _ANY_BUDGET, "steer")).mode
