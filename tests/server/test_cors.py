"""Other sites' pages, in a real browser."""

import json

import anthropic
import openai
import pytest

from tests.fleet.rig import Router
from tests.fleet.stand_in import StandIn
from tests.server.browser import another_site
from tests.server.support import Server, read_events, wait_until

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
FETCH = """async ([url, method, headers, body]) => {
  const response = await fetch(url, { method, headers, body }).catch(() => null);
  return response && {
    status: response.status, headers: Object.fromEntries(response.headers), text: await response.text(),
  };
}"""


@pytest.fixture(scope="module")
def ours():
    with another_site() as url:
        yield url


@pytest.fixture(scope="module", params=["a server with a key", "a router without keys"])
def api(request, ours, chat_model, shared_server):
    """The router's replica allows no origin itself."""
    allowing = ["--allowed-origins", f"https://other.example,{ours.upper()}/"]
    if "router" in request.param:
        started = Router(shared_server.url, *allowing)
    else:
        started = Server(chat_model, "--cache-tokens", 512, "--api-key", "key-a", *allowing)
    with started:
        yield started


def fetch(page, url, body=None, method="POST", headers=None):
    """None if the browser keeps the reply from the page."""
    headers = {"authorization": "Bearer key-a", "content-type": "application/json"} | (headers or {})
    return page.evaluate(FETCH, [url, method, headers, body and json.dumps(body)])


@pytest.mark.parametrize(
    ("sdk", "path"), [(openai.OpenAI, "/v1/chat/completions"), (anthropic.Anthropic, "/v1/messages")]
)
def test_an_allowed_page_calls_with_an_sdks_headers_and_reads_the_id(api, ours, page, sdk, path):
    with sdk(api_key="key-a") as client:
        headers = {
            name.lower(): text for name, text in client.default_headers.items() if isinstance(text, str)
        }
    headers |= {"anthropic-dangerous-direct-browser-access": "true", "x-request-id": "from-a-page"}
    page.goto(ours)
    reply = fetch(page, api.url + path, CHAT, headers=headers)
    assert (reply["status"], reply["headers"]["x-request-id"]) == (200, "from-a-page")


def test_an_allowed_page_reads_streams_and_errors(api, ours, page):
    page.goto(ours)
    streamed = fetch(page, f"{api.url}/v1/chat/completions", CHAT | {"stream": True})
    assert read_events(streamed["text"].splitlines())
    assert fetch(page, f"{api.url}/v1/chat/completions", {"messages": 7})["status"] == 400
    assert fetch(page, f"{api.url}/v1/prefixes/none", method="DELETE")["status"] == 404
    wrong_key = fetch(page, f"{api.url}/v1/prefixes", method="GET", headers={"authorization": "Bearer no"})
    assert wrong_key["status"] == (200 if isinstance(api, Router) else 401)


def test_another_page_is_refused_and_the_refusal_names_the_flag(api, page):
    prompt_tokens = api.metric("prompt_tokens_total")
    with another_site() as theirs:
        page.goto(theirs)
        url = f"{api.url}/v1/chat/completions"
        assert fetch(page, url, CHAT) is None
        assert page.evaluate(FETCH, [url, "POST", {}, json.dumps(CHAT)]) is None  # needs no preflight
    assert api.metric("prompt_tokens_total") == prompt_tokens
    wait_until(lambda: f"error=origin_not_allowed origin={theirs}" in api.log())
    preflight = api.http.options(url, headers={"origin": theirs, "access-control-request-method": "POST"})
    assert (preflight.status_code, "--allowed-origins" in preflight.text) == (403, True)


def test_a_star_allows_any_page_which_can_read_when_to_retry(page, ours):
    with StandIn() as replica, Router(replica.url, "--allowed-origins", "*") as router:
        replica.respond = lambda handler: handler.reply(429, {}, retry_after="1", vary="Origin")
        page.goto(ours)
        reply = fetch(page, f"{router.url}/v1/chat/completions", CHAT)
        assert (reply["status"], reply["headers"]["retry-after"]) == (429, "1")
        assert router.http.post("/v1/chat/completions", json=CHAT).headers["vary"] == "Origin"
        wait_until(lambda: "status=429" in router.log() and "any page can read" in router.log())
