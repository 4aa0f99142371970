import pytest

from tests.server.support import cached, fresh_tokens

BROWSER = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko)"}
REFUSED = {
    "another site": {"origin": "https://evil.example", "sec-fetch-site": "cross-site"},
    "another local port": {"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"},
    "an image or script tag": {"sec-fetch-site": "cross-site"},
    "a form, over plain HTTP": {"origin": "http://evil.example", "content-type": "text/plain"},
    "a sandboxed frame": {"origin": "null"},
    "a rebound name": {"origin": "http://evil.example:8000", "host": "evil.example:8000"},
    "a rebound name that plays a proxy": {**BROWSER, "host": "evil.example", "x-forwarded-host": "localhost"},
    "a name that only looks local": {**BROWSER, "host": "localhost.evil.example"},
}
ALLOWED = {
    "curl -d": {"content-type": "application/x-www-form-urlencoded"},
    "an SDK behind a proxy": {"host": "llm.example.com", "x-forwarded-for": "10.0.0.7"},
    "Node's fetch": {"host": "llm.example.com", "sec-fetch-mode": "cors", "user-agent": "node"},
    "PowerShell": {"host": "llm.example.com", "user-agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4"},
    "a desktop app": {**BROWSER, "origin": "tauri://localhost", "sec-fetch-site": "cross-site"},
    "our page": {**BROWSER, "origin": "http://localhost:8000", "host": "localhost:8000"},
    "our page by address": {**BROWSER, "origin": "http://[fd00::7]:8000", "host": "[fd00::7]:8000"},
    "our page by machine name": {**BROWSER, "origin": "http://gpubox:8000", "host": "GPUbox:8000"},
    "our page behind HTTPS": {
        **BROWSER,
        "origin": "https://llm.example.com",
        "host": "llm.example.com",
        "sec-fetch-site": "same-origin",
    },
    "our page behind a proxy that rewrites Host": {
        **BROWSER,
        "origin": "https://llm.example.com",
        "sec-fetch-site": "same-origin",
    },
}


@pytest.mark.parametrize("headers", REFUSED.values(), ids=REFUSED)
def test_another_sites_page_can_neither_read_nor_change_anything(server, headers):
    prompt = fresh_tokens(20)
    server.complete(prompt)
    spec = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in spec for method in spec[path] if method != "get"]
    routes += [
        ("get", "/v1/prefixes"),
        *(("post", f"/dashboard/{name}") for name in ("tree", "activity", "pin")),
    ]
    for method, path in routes:
        response = server.http.request(method, path, headers=headers)
        assert (response.status_code, "--api-key" in response.text) == (403, True), path
    assert cached(server.complete(prompt)) == 19
    assert server.http.get("/", headers=headers).status_code == 200  # a link to the dashboard still works


@pytest.mark.parametrize("headers", ALLOWED.values(), ids=ALLOWED)
def test_other_clients_and_our_own_page_are_let_in(server, headers):
    body = b'{"prompt": "hi", "max_tokens": 1}'
    assert server.http.post("/v1/completions", content=body, headers=headers).status_code == 200
    assert server.http.get("/v1/prefixes", headers=headers).status_code == 200
