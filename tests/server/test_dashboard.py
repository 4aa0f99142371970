"""The page in a real browser: Chromium, from the PATH."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.support import Server, cached, fresh_tokens

HOSTILE = "<img src=x onerror=document.title=1></span><script>document.title=2</script>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        rebinding = "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, rebinding])


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        crashes = []
        page.on("pageerror", lambda error: crashes.append(error))
        yield page
        assert not crashes


@contextmanager
def another_site():
    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


def test_html_in_a_prompt_or_a_name_stays_text_and_nothing_is_loaded_from_elsewhere(server, page):
    urls, complaints = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    for prompt in ("plain", HOSTILE):
        server.complete(prompt, cache_salt="html")
    page.goto(server.url)
    expect(page.locator("#recent .quote").first).to_contain_text(HOSTILE[:40])
    expect(page.locator("#recent .miss").first).to_contain_text("diverged at 1prompt: '<img src=x onerror")

    page.locator(".block", has_text=HOSTILE[:40]).click()
    expect(page.locator("#selection .quote")).to_contain_text(HOSTILE[:40])
    page.get_by_label("Name of the pin").fill(HOSTILE)
    page.get_by_role("button", name="Pin up to here").click()
    expect(page.locator(".block.pinned", has_text=HOSTILE[:40])).to_be_visible()
    assert server.complete(HOSTILE, cache_salt="html")["cache"]["pinned_tokens"] == 1 + len(HOSTILE)
    pin = page.locator("#pins li", has_text=HOSTILE)
    expect(pin).to_be_visible()
    assert (page.title(), page.locator("main img, main script").count()) == ("Trunkline", 0)

    pin.get_by_role("button", name="Unpin").click()
    expect(pin).to_have_count(0)
    assert server.complete(HOSTILE, cache_salt="html")["cache"]["pinned_tokens"] == 0
    assert all(url.startswith(server.url) for url in urls)
    assert not complaints


def test_a_prompt_can_be_tried_and_explained_in_a_narrow_window(server, page):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(server.url)
    page.get_by_label("Prompt", exact=True).fill("It is 10:40")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#verdict")).to_contain_text("prompt tokens were reused")
    page.get_by_label("Prompt", exact=True).fill("It is 10:41")
    page.get_by_role("button", name="Explain only").click()
    expect(page.locator("#verdict")).to_contain_text("messages[0]: '10:41' was '10:40'")
    page.get_by_label("Prompt", exact=True).fill("refuse me")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#trial .problem")).to_contain_text("as you wish")
    expect(page.locator("#recent li")).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_with_keys_it_asks_for_one_and_shows_that_tenant_alone(chat_model, page):
    with Server(chat_model, "--cache-tokens", 512, "--api-key", "ann:clé", "--api-key", "bob:b") as server:
        server.http.post(
            "/v1/completions", json={"prompt": "Ann's secret"}, headers={"x-api-key": "clé".encode()}
        )
        server.complete("Bob's plan", key="b")
        for name in ("tree", "activity", "pin"):
            server.post(f"/dashboard/{name}", status=401)
        page.goto(server.url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That key is not valid.")).to_be_visible()
        for key, own, other in (("clé", "secret", "plan"), ("b", "plan", "secret")):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator(".block")).to_contain_text(own)
            expect(page.locator("#recent")).to_contain_text(own)
            expect(page.locator("#first-token")).to_contain_text("mean of 1 request")
            assert other not in page.content()
            page.get_by_role("button", name="Change key").click()
        page.goto("about:blank")


def test_a_flush_and_cache_prompt_false_leave_no_text(server):
    def shown():
        return json.dumps([server.post("/dashboard/tree"), server.post("/dashboard/activity")])

    server.complete("kept for now")
    server.complete("never kept", cache_prompt=False)
    assert (shown().count("kept for now") >= 2, "never" in shown()) == (True, False)
    server.post("/flush_cache")
    assert "kept for now" not in shown()


def test_a_crowded_tree_is_folded_and_can_be_zoomed(server, page):
    server.complete([[7, 7, first, second, 9] for first in range(10, 30) for second in range(10, 20)])
    page.goto(server.url)
    expect(page.locator(".block.rest").first).to_be_visible()
    assert page.locator(".block").count() < 150
    page.locator('.block[title^="Tokens 2 to 3"]').last.click()
    page.get_by_role("button", name="Zoom in").click()
    expect(page.locator(".block")).to_have_count(1 + 10)


def test_other_sites_can_neither_flush_nor_frame_nor_rebind(server, page):
    prompt = fresh_tokens(20)
    server.complete(prompt)
    with another_site() as url:
        page.goto(url)
        with page.expect_response("**/flush_cache") as flush:
            page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors'})", f"{server.url}/flush_cache")
        assert flush.value.status == 403
        with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
            page.set_content(f'<iframe src="{server.url}"></iframe>')
    page.goto(server.url.replace("127.0.0.1", "rebound.test") + "/health")
    read = "async ([path, method]) => (await fetch(path, {method, referrerPolicy: 'no-referrer'})).status"
    for route in (["/dashboard/tree", "POST"], ["/flush_cache", "POST"], ["/v1/prefixes", "GET"]):
        assert page.evaluate(read, route) == 403
    assert cached(server.complete(prompt)) == 19
