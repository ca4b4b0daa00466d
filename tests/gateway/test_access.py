"""Which of an upstream's other routes a client can reach, and with whose key."""

from contextlib import contextmanager

import pytest
from aiohttp import web

from thinkcap.gateway.policy.access import PassThrough
from thinkcap.gateway.policy.config import Config

from support.gateway import gateway_before

ROUTES = ["/v1/embeddings", "/infill", "/slots/0?action=save", "/lora-adapters", "/models/load"]


@contextmanager
def before_every_route(**flags):
    """Yields the gateway, and the paths that reach the upstream. That wants its key, as llama-server can."""
    reached = []

    async def answer(request):
        reached.append(request.raw_path)
        return web.json_response({}, status=200 if request.headers.get("Authorization") == "Bearer secret" else 401)

    def prepare(upstream):
        handle = upstream.handle

        async def known_or_any(request):
            return await (handle if request.path in upstream._routes() else answer)(request)

        upstream.handle = known_or_any

    with gateway_before("llamacpp", prepare=prepare, upstream_key="secret", **flags) as running:
        reached.clear()
        yield running, reached


@pytest.mark.parametrize(
    ("flags", "served"),
    [
        ({}, ROUTES[:2]),
        ({"config": Config(max_budget=-1)}, ROUTES[:2]),
        ({"pass_through": ["/slots/*"]}, ROUTES[:3]),
        ({"pass_through": ["none", "/infill"]}, ROUTES[1:2]),
        ({"api_key": "key", "pass_through": ["all"]}, ROUTES),
        ({"api_key": "key", "pass_through": ["/slots/*"]}, [ROUTES[0], ROUTES[2]]),
    ],
)
def test_the_operators_key_goes_only_where_the_operator_lets_it(flags, served):
    with before_every_route(**flags) as (running, _):
        replies = {route: running.send(route, {}, X_Api_Key="key") for route in ROUTES}
        assert running.send("/v1/models", X_Api_Key="key").status == 200
    assert [route for route, reply in replies.items() if reply.status == 200] == served
    assert all("--pass-through" in reply.text for reply in replies.values() if reply.status != 200)


@pytest.mark.parametrize("restriction", ["key", "max_budget = 0", "[models.toy]\nmax_budget = 9"])
def test_a_key_or_any_ceiling_closes_the_other_routes_however_they_are_spelled(tmp_path, restriction):
    (path := tmp_path / "thinkcap.toml").write_text(restriction)
    statuses = {
        403: [
            *("POST /generate", "POST /generate/", "POST /v1//generate", "POST /%67enerate", "POST /generate?/rerank"),
            *("POST /v1/v1/chat/completions", "POST /v1/Chat/Completions", "PUT /v1/chat/completions"),
            *("POST /v1/audio/transcriptions", "DELETE /api/delete", "POST /api/pull", "DELETE /v1/models/toy"),
        ],
        400: [f"GET /v1/models/{up}slots" for up in ("../", "%2e%2E/", "..%2f", "%252e%252e/", "..%5c", "..;/")],
        200: ["POST /v1/embeddings", "POST /rerank/", "GET /v1/models/toy", "GET /api/tags"],
    }
    flags = {"api_key": "key"} if restriction == "key" else {"config": Config(path)}
    with before_every_route(**flags) as (running, reached):
        for status, requests in statuses.items():
            for method, route in map(str.split, requests):
                assert running.send(route, {}, method, X_Api_Key="key").status == status, route
    assert reached == ["/v1/embeddings", "/rerank/", "/v1/models/toy"]


@pytest.mark.parametrize(("opened", "unbudgeted"), [([], []), (["/slots/*"], []), (["/v1/infill"], ["/infill"])])
def test_only_a_generating_route_that_was_opened_escapes_the_ceiling(opened, unbudgeted):
    assert PassThrough(opened, restricted=True).unbudgeted == unbudgeted
