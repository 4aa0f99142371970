import openai
import pytest
from playwright.sync_api import sync_playwright

from tests.server.actor import save_actor
from tests.server.browser import QUIET
from tests.server.support import Server, save_tiny_chat_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return save_tiny_chat_model(tmp_path_factory.mktemp("chat_model"))


@pytest.fixture(scope="session")
def shared_server(chat_model):
    with Server(chat_model, "--cache-tokens", 2048, "--served-model-name", "tiny") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """With an empty cache, but for pins. A test that pins does so under a salt of its own."""
    shared_server.post("/flush_cache")
    return shared_server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def actor_model(tmp_path_factory):
    return save_actor(tmp_path_factory.mktemp("actor"))


@pytest.fixture(scope="session")
def shared_actor(actor_model):
    with Server(actor_model, "--cache-tokens", 32768) as server:
        yield server


@pytest.fixture
def actor(shared_actor):
    """A server whose model reasons and calls tools, with nothing cached or pinned."""
    shared_actor.http.delete("/v1/prefixes")
    shared_actor.post("/flush_cache")
    return shared_actor


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        rebinding = "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET, rebinding])


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        crashes = []
        page.on("pageerror", lambda error: crashes.append(error))
        yield page
        assert not crashes
