from contextlib import ExitStack

from aiohttp import web

from support.cases import ENDLESS
from support.gateway import QUESTION, gateway, gateway_before, stand_in

CHAT, PAGE, OTHER = "/v1/chat/completions", "https://page.example", "https://other.example"
ALLOW = "Access-Control-Allow-Origin"


def allowing(*origins):
    def prepare(upstream):
        @web.middleware
        async def cors(request, handler):
            response = web.Response() if request.method == "OPTIONS" else await handler(request)
            if not response.prepared and request.headers.get("Origin") in origins:
                response.headers.update({ALLOW: request.headers["Origin"], "Access-Control-Allow-Headers": "its-own"})
            return response

        app = upstream.application()
        app.middlewares.append(cors)
        upstream.application = lambda: app
        upstream.say(ENDLESS)

    return prepare


def preflight(running, origin):
    asked = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
    return running.send(CHAT, method="OPTIONS", Origin=origin, **asked)


def each_kind_of_reply(running, origin):
    ask, headers = {"messages": QUESTION, "thinking_budget": 2}, {"Origin": origin, "X_Api_Key": "key"}
    replies = [running.send(CHAT, body, **headers) for body in (ask, ask | {"stream": True}, {})]
    replies += [running.send("/v1/models", **headers), running.send(CHAT, ask, Origin=origin)]
    replies.append(preflight(running, origin))
    return [(reply.status, reply.headers.get_all(ALLOW)) for reply in replies]


def assert_only_one_may_call(running, allowed, refused):
    assert each_kind_of_reply(running, refused) == [(403, None)] * 6
    assert running.upstream.calls == []
    assert each_kind_of_reply(running, allowed) == [(status, [allowed]) for status in (200, 200, 400, 200, 401, 204)]


def test_the_upstream_says_which_pages_may_call():
    with gateway_before("llamacpp", prepare=allowing(PAGE), api_key="key") as running:
        assert_only_one_may_call(running, allowed=PAGE, refused=OTHER)
        assert {running.send(CHAT, {}, Origin=odd).status for odd in ("null", "", f"{PAGE}é")} == {403}
        assert preflight(running, PAGE).headers["Access-Control-Allow-Headers"] == "its-own"


def test_the_operators_origins_take_the_place_of_the_upstreams():
    with gateway_before("llamacpp", prepare=allowing(PAGE), api_key="key", allow_origins=[f"{OTHER}/"]) as running:
        assert_only_one_may_call(running, allowed=OTHER, refused=PAGE)
        assert preflight(running, OTHER).headers["Access-Control-Allow-Headers"] == "authorization"


def test_an_open_upstream_does_not_open_a_strict_one():
    with (
        stand_in("llamacpp", prepare=allowing(PAGE, OTHER)) as first,
        stand_in("llamacpp", prepare=allowing(PAGE)) as second,
        gateway(upstream=[first.url, second.url]) as running,
    ):
        assert [preflight(running, origin).headers.get(ALLOW) for origin in (PAGE, OTHER)] == [PAGE, None]


def test_a_page_is_told_to_try_again_while_no_upstream_can_say():
    with ExitStack() as upstreams:
        upstream = upstreams.enter_context(stand_in("llamacpp", prepare=allowing(PAGE)))
        with gateway(upstream=upstream.url) as running:
            upstreams.close()
            assert running.send(CHAT, {}, Origin=PAGE).status == 503
