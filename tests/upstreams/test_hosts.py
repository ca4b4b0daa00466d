"""Reaching a server: base URLs with a path, HTTPS, proxies, redirects and long lists of models."""

import os
import shutil
import ssl
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from thinkcap import Client, ModelError, UpstreamError
from thinkcap.core import Fault
from thinkcap.upstreams import http
from thinkcap.upstreams.servers import server as server_module

from support.cases import ENDLESS
from support.gateway import in_thread, listen, site
from support.standin import StandIn, refusal
from support.toy import toy_tokenizer


@pytest.fixture
def host(stack):
    """A bare OpenAI server whose API is at `root`, and which answers any other path with the status `elsewhere`."""

    def host(root="/v1", elsewhere=404, tls=None):
        server = StandIn("text", toy_tokenizer("pre_opened"))
        server.say(ENDLESS)
        server.seen = []

        async def route(request):
            server.seen.append(request)
            if (path := "/v1" + request.path.removeprefix(root)) in server._routes() and request.path.startswith(root):
                return await server.handle(request, path)
            return refusal("no such route", elsewhere)

        app, (listener, server.url) = web.Application(), listen()
        app.router.add_route("*", "/{path:.*}", route)
        stack.enter_context(in_thread(secure_site(app, listener, tls) if tls else site(app, listener)))
        return server

    return host


@asynccontextmanager
async def secure_site(app, listener, tls):
    await (runner := web.AppRunner(app)).setup()
    await web.SockSite(runner, listener, ssl_context=tls).start()
    yield
    await runner.cleanup()


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def answer(server, url, **keywords):
    with Client(url, tokenizer=server.tokenizer.name_or_path, **keywords) as client:
        return client.chat("Hi", budget=4).content


@pytest.mark.parametrize("elsewhere", [404, 403])
@pytest.mark.parametrize("root", ["/api/v1", "/beta", "/compatible-mode/v1", "/api/paas/v4", "/v1beta/openai", ""])
def test_a_base_url_may_be_the_root_of_the_api(host, root, elsewhere):
    server = host(root, elsewhere)
    assert answer(server, f"{server.url}{root}/") == "42"
    assert {path for path, _, _ in server.calls} == {f"{root}/completions"}


def test_a_base_url_may_be_where_a_whole_server_is_mounted(host):
    server = host("/team/v1")
    assert answer(server, f"{server.url}/team") == "42"


def test_a_refused_key_is_not_taken_for_a_wrong_url(host):
    server = host("/beta")
    server.intercept = lambda *_: refusal("no", 401)
    with pytest.raises(UpstreamError, match="wants a key"):
        answer(server, f"{server.url}/beta")


def test_a_redirect_is_not_followed_and_its_address_is_named(host):
    server, moved = host(), host()
    server.intercept = lambda path, _: web.Response(status=308, headers={"Location": moved.url + path})
    with pytest.raises(ModelError, match=f"redirects to {moved.url}/v1/models"):
        answer(server, server.url)
    assert not moved.seen


def test_a_bare_list_of_thousands_is_not_fetched_for_each_request(host, monkeypatch):
    server, cards = host(), [{"id": f"model-{number}"} for number in range(5000)]
    server.intercept = lambda path, _: cards if path == "/v1/models" else None
    with Client(server.url, tokenizer=server.tokenizer.name_or_path, model="model-4321") as client:
        client.chat("Hi", budget=4)
        server.requests.clear()
        monkeypatch.setattr(server_module, "TRUSTED_SECONDS", 0.1)
        time.sleep(0.1)
        assert client.chat("Hi", budget=4).content == "42"
    assert {(path, body["model"]) for path, body in server.requests} == {("/v1/completions", "model-4321")}


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_the_environments_proxy_is_used(host, monkeypatch, scheme):
    proxy = host()
    monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("http://", f"{scheme}ann:secret@"))
    assert answer(proxy, "http://models.invalid/v1") == "42"
    assert {(each.host, each.headers["Proxy-Authorization"]) for each in proxy.seen} == {
        ("models.invalid", "Basic YW5uOnNlY3JldA==")
    }


def test_this_machine_and_hosts_in_no_proxy_are_reached_directly(host, monkeypatch):
    server, proxy = host(), host()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", ".invalid")
    assert (answer(server, server.url), proxy.seen) == ("42", [])
    assert http._proxy_for(http.base_url("models.invalid:8000")) is None


def test_a_proxy_that_refuses_a_tunnel_is_named(host, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", (proxy := host()).url)
    with pytest.raises(UpstreamError, match="through the environment's proxy"):
        answer(proxy, "https://models.invalid/v1")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_works_once_the_certificate_is_trusted(host, tmp_path):
    key, certificate, tls = tmp_path / "key.pem", tmp_path / "cert.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    options = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(["openssl", *options, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls.load_cert_chain(certificate, key)
    server = host(tls=tls)
    url = server.url.replace("http:", "https:")
    with pytest.raises(UpstreamError, match=r"certificate is not trusted.*SSL_CERT_FILE"):
        answer(server, url)
    # aiohttp reads the variable when it is imported.
    program = f"import thinkcap; print(thinkcap.Client({url!r}, tokenizer={server.tokenizer.name_or_path!r})"
    command = [sys.executable, "-c", program + ".chat('Hi', budget=4).content)"]
    assert subprocess.check_output(command, env=os.environ | {"SSL_CERT_FILE": str(certificate)}, text=True) == "42\n"


def test_a_connect_time_out_is_not_taken_for_silence(host, monkeypatch):
    async def time_out(*_, **__):
        raise aiohttp.ConnectionTimeoutError

    monkeypatch.setattr(http._Pool, "connect", time_out)
    server = host()
    with pytest.raises(UpstreamError, match="cannot be reached") as caught:
        answer(server, server.url)
    assert caught.value.kind is Fault.UNREACHABLE
