"""The page in a real browser."""

import json
import re
import signal
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.fleet.rig import Router
from tests.server.browser import another_site
from tests.server.support import Server, cached, fresh_tokens, wait_until
from trunkline.frontend.pins.files import read_pin_file

HOSTILE = "<img src=x onerror=document.title=1></span><script>document.title=2</script>"
TITLES = "[...document.querySelectorAll('.block')].map((block) => block.title)"
ACCEPT_ANY_NAME = "from trunkline.frontend.pins import names; names._DOT_SEGMENTS.clear()"

expect.set_options(timeout=60_000)


@pytest.fixture
def unpinned(server):
    """The server, with no pins before the test or after it."""
    server.http.delete("/v1/prefixes")
    server.post("/flush_cache")
    yield server
    server.http.delete("/v1/prefixes")


def pins_of(server):
    return {pin["name"]: pin["tokens"] for pin in server.http.get("/v1/prefixes").json()["data"]}


def messages_of(server, name):
    return server.http.get(f"/v1/prefixes/{name}").json()["messages"]


def system(text):
    return [{"role": "system", "content": text}]


def fill_pin_form(page, name, text):
    button(page, "Add…").click()
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_label("Text", exact=True).fill(text)
    return page.locator("#pin-form")


def choose_files(page, paths):
    with page.expect_file_chooser() as choosing:
        button(page, "Choose files…").press("Enter")
    choosing.value.set_files(paths)


def store(server, prompt, **body):
    """Caches a prompt, with no random reply after it."""
    server.complete(prompt, max_tokens=0, **body)


def block(page, text):
    return page.locator(".block", has_text=text)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def lefts(locator, *needles):
    """Where each needle is drawn, across the page."""
    return locator.evaluate(
        """(element, needles) => needles.map((needle) => {
            const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
            while (texts.nextNode() && !texts.currentNode.data.includes(needle));
            const [range, start] = [new Range(), texts.currentNode.data.indexOf(needle)];
            range.setStart(texts.currentNode, start);
            range.setEnd(texts.currentNode, start + needle.length);
            return range.getBoundingClientRect().left;
        })""",
        needles,
    )


def ascending(numbers):
    return numbers == sorted(set(numbers))


@contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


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
    expect(page.locator("#reuse")).to_contain_text("prompt tokens were reused")
    page.get_by_label("Prompt", exact=True).fill("It is 10:41")
    page.get_by_role("button", name="Explain only").click()
    expect(page.locator("#reuse")).to_contain_text("messages[0]: '10:41' was '10:40'")
    page.get_by_label("Prompt", exact=True).fill("refuse me")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#trial .problem")).to_contain_text("as you wish")
    expect(page.locator("#recent li")).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_characters_are_whole_wherever_prompts_part(unpinned, page):
    family, other_family = "👩\u200d👩\u200d👧", "👩\u200d👩\u200d👦"
    pairs = [
        ("👍 thanks", "🎉 we shipped"),
        ("שלום עולם", "שלג יורד"),
        (f"{family} home", f"{other_family} away"),
        ("世界", "丘陵"),
        ("e\u0301te", "e\u0300re"),
    ]
    arabic = "مرحبا بكم في هذا المستند الطويل جدا عن الذاكرة"
    for number, pair in enumerate([*pairs, [arabic]]):
        for text in pair:
            unpinned.complete(text, cache_salt=str(number), logit_bias={"4": 100})  # the reply is "!"
    page.goto(unpinned.url)
    firsts = [
        "👍 thanks",
        "🎉 we shipped",
        "ום עולם",
        "ג יורד",
        *(text for pair in pairs[2:] for text in pair),
    ]
    expect(block(page, "e\u0300re")).to_be_visible()
    quotes = {title.split("\n")[1].strip("\u2068\u2069!") for title in page.evaluate(TITLES)}
    assert quotes == {*firsts, "", "של", "مرحبا بكم في هذا المستن…"}
    listed = page.locator("#recent .quote").all_text_contents()
    assert listed[1::2] == ["e\u0300re", "丘陵", f"{other_family} away", "ג יורד", "🎉 we shipped"]
    expect(page.locator("#recent")).to_contain_text(f"'{other_family} away' was '{family} home'")
    assert "\ufffd" not in page.content()
    assert "\\x" not in page.content()


def test_text_reads_in_its_own_direction_and_reorders_none_of_the_page(unpinned, page):
    override = "\u2069\u202e"  # closes any isolate, and then reverses what follows
    for prompt in ("אב גד?", "הו זח.", f"{override}plain"):
        unpinned.complete(prompt, logit_bias={"4": 100})
    unpinned.post("/v1/prefixes", name=f"{override}name", prompt="x")
    page.goto(unpinned.url)
    reversing, hebrew = (page.locator("#recent li").nth(row) for row in (0, 1))
    assert ascending(lefts(hebrew.locator(".quote"), ".", "זח", "הו"))
    assert ascending(lefts(hebrew.locator(".miss"), "prompt", ".", "זח", "הו", "was", "?", "גד", "אב"))
    assert ascending(lefts(reversing.locator(".miss"), "diverged", "prompt", "plain", "w", "s"))
    assert ascending(lefts(page.locator("#pins li .muted"), "2", "tokens"))
    block(page, "אב גד?").click()
    for quote in (page.locator("#selection .quote"), block(page, "אב גד?")):
        assert ascending(lefts(quote, "?", "גד", "אב"))


@pytest.mark.parametrize("marks", [("<|im_end|>", "<|im_start|>"), ("[/INST]", "</s>")])
def test_control_tokens_in_a_quote_stay_whole_and_in_order(unpinned, page, marks):
    end, start = marks
    for prompt in ("x", f"הו זח{end}\n{start}user"):
        unpinned.complete(prompt, logit_bias={"4": 100})
    page.goto(unpinned.url)
    miss = page.locator("#recent .miss").first
    expect(miss).to_contain_text(f"'הו זח{end}\\n{start}user'")
    assert ascending(lefts(miss, "זח", "הו", end[0], end[2:-1], end[-1], "\\n", start, "user", "was"))


def test_every_row_of_a_tall_tree_shows_its_text(unpinned, page):
    for letter in "abcdefghijklmnopqrstuvwxyz":
        store(unpinned, letter * 9)
    page.goto(unpinned.url)
    expect(page.locator(".block .quote", has_text=re.compile(r"(.)\1{8}"))).to_have_count(26)
    lowest = max(page.locator(".block").all(), key=lambda each: each.bounding_box()["y"])
    lowest.click()
    expect(page.locator("#selection .quote")).to_have_text(lowest.locator(".quote").inner_text())


def test_unpin_takes_one_pin_however_it_is_pressed(unpinned, page):
    names = ["a", "b/?&#%+ 1", "c", "d", "e"]
    for name in names:
        unpinned.post("/v1/prefixes", name=name, prompt="pinned")
    page.goto(unpinned.url)
    rows = page.locator("#pins li")
    place = centre(button(rows.first, "Unpin"))
    page.mouse.click(*place)
    expect(rows).to_have_count(4)
    page.mouse.down(click_count=2)  # a double click's second half, once the list has been redrawn
    page.mouse.up(click_count=2)
    page.mouse.click(*place)

    place = centre(button(rows.nth(1), "Unpin"))
    page.mouse.move(*place)
    unpinned.http.delete("/v1/prefixes", params={"name": names[1]})
    for number in range(20):
        store(unpinned, f"{number} makes the tree taller")
    expect(rows).to_have_count(3)
    expect(page.get_by_title("makes the tree")).to_have_count(20)
    assert centre(button(rows.filter(has=page.get_by_title("c", exact=True)), "Unpin")) == place

    button(rows.first, "Unpin").press("Enter")
    expect(rows).to_have_count(2)
    expect(rows.first).to_be_focused()
    page.keyboard.press("Enter")
    for name in ("d", "Unpin"):
        page.keyboard.press("Tab")
        expect(button(rows.first, name)).to_be_focused()
    assert list(pins_of(unpinned)) == ["d", "e"]


def test_pinning_under_a_name_in_use_asks(unpinned, page):
    unpinned.post("/v1/prefixes", name="manual", prompt="old")
    store(unpinned, "the new manual")
    page.goto(unpinned.url)
    block(page, "the new manual").click()
    page.get_by_label("Name of the pin").fill("manual")
    button(page, "Pin up to here").dblclick()
    expect(page.get_by_role("dialog")).to_contain_text("A pin of 4 tokens has this name")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.get_by_label("Name of the pin")).to_have_value("manual")
    assert pins_of(unpinned) == {"manual": 4}
    button(page, "Pin up to here").click()
    button(page, "Replace").click()
    expect(page.locator("#pins li")).to_contain_text("15 tokens")


def test_pasted_text_is_pinned_and_read_and_a_refusal_keeps_it(unpinned, page):
    unpinned.post("/v1/prefixes", name=HOSTILE, prompt=list(range(40, 50)))
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(unpinned.url)
    button(page, HOSTILE).click()
    expect(page.locator(".opening div")).to_have_text("EFGHIJKLMN")
    page.keyboard.press("Escape")
    expect(button(page, HOSTILE)).to_be_focused()

    form = fill_pin_form(page, HOSTILE, "x" * 1500)
    expect(form.get_by_label("disk")).to_be_disabled()
    button(form, "Add").click()
    button(page, "Replace").click()
    expect(form.locator(".problem")).to_contain_text("--pin-budget")
    expect(form.get_by_label("Text")).to_have_value("x" * 1500)
    form.get_by_label("Text").fill(f"\ufeff{HOSTILE}\n \n")
    button(form, "Add").dblclick()
    expect(page.get_by_role("dialog", name="Replace this pin?")).to_contain_text("A pin of 10 tokens")
    page.keyboard.press("Escape")
    expect(button(form, "Add")).to_be_enabled()
    assert pins_of(unpinned) == {HOSTILE: 10}
    page.keyboard.press("Enter")
    button(page, "Replace").click()
    expect(button(page, "Add…")).to_be_focused()
    assert messages_of(unpinned, HOSTILE) == system(HOSTILE)
    button(page, HOSTILE).click()
    expect(page.locator(".opening > *")).to_have_text(["system", HOSTILE])
    assert (page.title(), page.locator("main img, dialog img").count()) == ("Trunkline", 0)
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_each_of_several_models_has_its_own_page_and_only_a_prompt_loads_one(chat_model, page):
    flags = ["--cache-tokens", 512, "--served-model-name", "first", "--extra-model", f"<b>& ?={chat_model}"]
    with Server(chat_model, *flags) as server:
        store(server, "of the first model")
        page.goto(server.url)
        expect(block(page, "of the first model")).to_be_visible()
        page.get_by_label("Model").select_option("<b>& ?")
        expect(page.locator("#model")).to_have_text("not loaded")
        expect(page.get_by_label("Model")).to_have_value("<b>& ?")
        assert server.metric("model_loads_total", model="<b>& ?") == 0
        page.get_by_label("Prompt", exact=True).fill("of the other")
        page.get_by_label("No chat template").check()
        button(page, "Send").click()
        expect(block(page, "of the other")).to_be_visible()
        expect(block(page, "of the first model")).to_have_count(0)
        page.set_viewport_size({"width": 340, "height": 700})
        page.locator("#sign-out").evaluate("button => button.hidden = false")  # as with a key
        assert page.locator("header").evaluate("header => header.scrollHeight <= header.clientHeight")


def test_chosen_files_make_the_pin_that_the_flag_makes(unpinned, page, tmp_path):
    texts = {"b.md": "\ufeffone\r\ntwo\rthree \r\n\r\n", 'C "é".txt': "\n four\x85\n\x1c", "a.json": "{}"}
    texts |= {"ß": "5", "st": "6", "🎉": "7", "\uff41": "8", "empty.txt": " \n", ".hidden": "9"}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
    page.goto(unpinned.url)
    for name, source, paths in (("all", "", texts), ("", "b.md", ["b.md"])):
        form = fill_pin_form(page, name, "pasted")
        for encoding in ("latin-1", "utf-16-le"):
            unreadable = {"name": f"{encoding}.txt", "mimeType": "text/plain"}
            choose_files(
                page, [unreadable | {"buffer": ("é" if encoding == "latin-1" else "e").encode(encoding)}]
            )
            expect(form.locator(".problem")).to_contain_text(f'"{encoding}.txt" is not UTF-8 text')
        choose_files(page, [tmp_path / path for path in paths])
        expect(form.locator("#chosen-files")).to_contain_text("b.md")
        button(form, "Add").click()
        expect(form).to_be_hidden()
        expected = read_pin_file(tmp_path / source).source["messages"]
        assert messages_of(unpinned, name or "b") == expected


def test_a_pin_being_computed_is_listed_and_can_be_cancelled(unpinned, page):
    def computing():
        return [pin["name"] for pin in unpinned.http.get("/v1/prefixes").json()["computing"]]

    page.goto(unpinned.url)
    form = fill_pin_form(page, "slow", "some text")
    with stopped(unpinned.engine):
        button(form, "Add").click()
        wait_until(computing)
        button(form, "Close").click()
        expect(page.locator("#pins li")).to_contain_text("0 of 20 tokens")
        expect(button(page, "Unpin")).to_have_count(0)
        button(page, "Add…").click()
        button(form, "Cancel").click()
        wait_until(lambda: not computing())
    expect(page.locator("#pins li")).to_have_count(0)
    expect(form.get_by_label("Text")).to_have_value("some text")
    assert pins_of(unpinned) == {}

    failure = 'data: {"error": {"message": "the disk is full"}}\n\ndata: [DONE]\n\n'
    page.route(
        "**/v1/prefixes",
        lambda route: route.fulfill(body=failure) if route.request.post_data else route.fallback(),
    )
    button(form, "Add").click()
    expect(form.locator(".problem")).to_have_text("the disk is full")


def test_thousands_of_pins_are_filtered_and_a_poll_redraws_none(server, page):
    data = [{"name": f"Doc {n:04}", "tokens": 9, "ttl": None, "keep": "disk"} for n in range(3000)]
    computing = [{"name": "new", "total": 2000, "cache": 0, "processed": 500}]
    page.route("**/v1/prefixes", lambda route: route.fulfill(json={"data": data, "computing": computing}))
    page.goto(server.url)
    rows = page.locator("#pins li")
    expect(page.locator("#pin-count")).to_contain_text("50 of 3,001")
    expect(rows).to_have_count(50)
    expect(rows.first.get_by_role("progressbar")).to_have_attribute("value", "0.25")
    page.evaluate("""() => {
        window.changes = [];
        const observer = new MutationObserver((records) => changes.push(...records));
        for (const part of document.querySelectorAll("#pins ul, #trial select")) {
            observer.observe(part, { subtree: true, childList: true });
        }
    }""")
    computing[0]["processed"] = 1000
    expect(rows.first).to_contain_text("1,000 of 2,000 tokens")
    assert page.evaluate("changes.length") == 1
    page.get_by_label("Filter pins").fill("doc 299")
    expect(rows.locator(".name")).to_have_text([f"Doc 299{n}" for n in range(10)])
    expect(rows.first).to_contain_text("9 tokens · disk")
    page.get_by_label("Filter pins").fill("absent")
    expect(page.locator("#pins .empty")).to_have_text("No name matches.")


def test_a_prompt_is_tried_after_the_chosen_pin_and_never_silently_without_it(unpinned, page):
    unpinned.post("/v1/prefixes", name="manual", messages=system("m" * 100))
    page.goto(unpinned.url)
    menu, problem = page.get_by_label("Pin to begin with"), page.locator("#trial .problem")
    menu.select_option("manual")
    unpinned.post("/v1/prefixes", name="a text", prompt="plain")
    expect(menu.locator("option")).to_have_text(["No pin", "a text", "manual"])
    page.get_by_label("Prompt", exact=True).fill("Well?")
    button(page, "Send").click()
    expect(page.locator("#reuse")).to_contain_text("111 of 135 prompt tokens were reused")
    unpinned.http.delete("/v1/prefixes/manual")
    expect(menu.locator(":checked")).to_have_text("(removed) manual")
    button(page, "Send").click()
    expect(problem).to_contain_text("has been removed")

    button(page, "a text").click()
    button(page, "Try a prompt").click()
    expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
    expect(menu.locator("option")).to_have_text(["No pin", "a text"])
    button(page, "Send").click()
    expect(problem).to_contain_text("tick “No chat template”")
    page.get_by_label("No chat template").check()
    button(page, "Explain only").click()
    expect(page.locator("#reuse")).to_contain_text("6 of 11 prompt tokens would be reused")


def test_a_truncated_request_says_how_many_messages_it_lost(server, page):
    history = [{"role": "user", "content": "x" * 2100}, {"role": "assistant", "content": "y"}]
    for messages in ([], history):
        server.chat([*messages, {"role": "user", "content": "Well?"}], truncation="auto")
    page.goto(server.url)
    expect(page.locator("#recent li")).to_have_count(2)
    expect(page.locator("#recent .truncation")).to_have_text(["truncated2 messages left out"])


def test_a_flush_asks_and_leaves_no_text_or_selection_in_any_tab(unpinned, page, browser):
    store(unpinned, "a secret")
    with browser.new_page() as other:
        for tab in (page, other):
            tab.goto(unpinned.url)
            block(tab, "a secret").click()
        other.get_by_label("No chat template").check()
        other.get_by_label("Prompt", exact=True).fill("a story")
        button(other, "Explain only").click()
        expect(other.locator("#reuse")).to_contain_text("was 'secret'")
        button(page, "Flush…").press("Enter")
        expect(button(page, "Cancel")).to_be_focused()
        page.keyboard.press("Enter")
        assert unpinned.post("/v1/cache/explain", prompt="a secret")["cached_tokens"] == 8
        button(page, "Flush…").click()
        with page.expect_response("**/flush_cache"):
            button(page, "Flush").click()
        store(unpinned, "a puzzle")  # in the same place, and as long
        for tab in (page, other):
            expect(block(tab, "a puzzle")).to_be_visible()
            expect(tab.locator("#selection")).to_be_hidden()
            assert (tab.locator(".selected").count(), "secret" in tab.content()) == (0, False)


def test_a_name_being_typed_outlasts_its_chats_turns_and_pins_what_was_selected(unpinned, page):
    first = "the first turn of a chat"
    store(unpinned, first)
    page.goto(unpinned.url)
    block(page, first).click()
    page.get_by_label("Name of the pin").press_sequentially("my ")
    store(unpinned, first + ", and a second")
    expect(block(page, "a second")).to_be_visible()
    store(unpinned, "the first fork")
    expect(page.locator(".selected")).to_have_count(2)
    page.keyboard.type("chat\n")
    expect(page.locator("#pins li")).to_contain_text("my chat")
    assert pins_of(unpinned) == {"my chat": 1 + len(first)}
    assert unpinned.complete(first)["cache"]["pinned_tokens"] == 1 + len(first)
    page.keyboard.press("Escape")
    expect(page.locator("#selection")).to_be_hidden()
    expect(page.locator(".selected")).to_have_count(0)
    expect(page.locator(".block:focus")).to_contain_text("the first")


def test_an_evicted_selection_says_so_and_pins_nothing(unpinned, page):
    store(unpinned, "soon gone")
    page.goto(unpinned.url)
    block(page, "soon gone").press("Enter")
    page.keyboard.type("late")
    for number in range(3):
        store(unpinned, [10 + number] * 1024)
    expect(page.locator("#selection")).to_contain_text("no longer cached")
    page.keyboard.press("Enter")
    expect(page.locator("#tree .problem")).to_have_text("those tokens are no longer cached")
    assert (pins_of(unpinned), page.locator(".selected").count()) == ({}, 0)


def test_a_redrawing_changes_neither_what_is_pressed_nor_what_is_being_copied(unpinned, page):
    for prompt in ("one prompt", "two"):
        unpinned.complete(prompt)
    page.goto(unpinned.url)
    page.locator("#recent .quote").last.select_text()
    unpinned.complete("another")
    expect(page.locator("#recent li")).to_have_count(3)
    assert page.evaluate("getSelection().toString()").strip() == "one prompt"
    page.mouse.move(*centre(block(page, "one prompt")))
    page.mouse.down()
    store(unpinned, "heavier, and so drawn above the others")
    expect(block(page, "heavier")).to_be_visible()
    page.mouse.up()
    expect(page.locator("#selection .quote")).to_contain_text("one prompt")
    headings = page.get_by_role("columnheader")
    expect(headings).to_have_text(["Prompt", "By tier", "Tokens reused", "First token", "Age"])


def test_a_pin_change_that_is_not_stored_is_shown_until_one_is(unpinned, page):
    unpinned.post("/v1/prefixes", name="kept", prompt="some text")
    page.goto(unpinned.url)
    refusal = {"status": 503, "json": {"error": {"message": "the disk is full"}}}
    page.route(re.compile(r"dashboard/pin|prefixes\?"), lambda route: route.fulfill(**refusal))
    block(page, "some text").click()
    page.get_by_label("Name of the pin").fill("more")
    for card, action in (("#tree", "Pin up to here"), ("#pins", "Unpin")):
        button(page, action).click()
        expect(page.locator(f"{card} .problem")).to_have_text("the disk is full")
    page.unroute_all()
    for card, action in (("#pins", "Unpin"), ("#tree", "Pin up to here")):
        button(page, action).click()
        expect(page.locator(f"{card} .problem")).to_be_hidden()
    expect(page.locator("#pins .name")).to_have_text(["more"])


def test_a_stopped_engine_or_server_is_not_called_live(server, page):
    page.goto(server.url)
    for process, words in ((server.engine, "no word from the engine"), (server.process, "the server")):
        expect(page.locator("#status")).to_have_text("live")
        with stopped(process):
            expect(page.locator("#status")).to_contain_text(words)
    expect(page.locator("#status")).to_have_text("live")


def test_a_fleet_says_that_a_replica_is_missing_and_pins_on_all(unpinned, chat_model, page):
    store(unpinned, "still here")
    with Server(chat_model, "--cache-tokens", 512) as other, Router(other.url, unpinned.url) as router:
        page.goto(router.url)
        expect(page.locator("#status")).to_have_text("live")
        with stopped(other.process):
            expect(page.locator("#status")).to_have_text("1 of 2 replicas missing")
            expect(block(page, "still here")).to_be_visible()
        expect(page.locator("#status")).to_have_text("live")
        button(fill_pin_form(page, "a/b ?", "for all"), "Add").click()
        expect(page.locator("#pin-form")).to_be_hidden()
        assert pins_of(other) == pins_of(unpinned) == {"a/b ?": 18}
        button(page, "a/b ?").click()
        expect(page.locator(".opening")).to_contain_text("for all")


def test_a_restart_with_other_keys_or_none_is_followed_and_leaves_no_tenants_text(chat_model, page, tmp_path):
    flags = ["--cache-tokens", 512, "--disk-cache", tmp_path]
    with Server(chat_model, *flags, "--api-key", "ann:a", setup=ACCEPT_ANY_NAME) as server:
        flags += ["--port", server.url.rsplit(":", 1)[1]]
        server.post("/v1/prefixes", name="..", prompt="secret", key="a")
        server.post("/v1/prefixes", name="secret name", prompt="secret", key="a")
        server.complete("secret too", key="a")
        page.goto(server.url)
        page.get_by_label("API key").fill("a")
        page.keyboard.press("Enter")
        block(page, "secret").click()
        page.get_by_label("Prompt", exact=True).fill("my secret")
        page.get_by_label("Pin to begin with").select_option("secret name")
    expect(page.locator("#status")).to_have_text("cannot reach the server")
    button(page, "Send").click()
    expect(page.locator("#trial .problem")).to_have_text("cannot reach the server")

    with Server(chat_model, *flags, "--api-key", "ann:b") as server:
        expect(page.get_by_text("That key is not valid.")).to_be_visible()
        expect(page.locator("#status")).to_have_text("")
        assert "secret" not in page.content()
        page.get_by_label("API key").fill("b")
        expect(page.get_by_text("That key is not valid.")).to_be_hidden()
        page.keyboard.press("Enter")
        button(page.locator("#pins li", has_text=".."), "Unpin").click()
        expect(page.locator("#pins .name")).to_have_text(["secret name"])
        expect(page.get_by_label("Prompt", exact=True)).to_have_value("")
        expect(page.locator("#trial .problem")).to_be_hidden()
        form = fill_pin_form(page, "shelved", "a secret on disk")
        form.get_by_label("disk").check()
        button(form, "Add").click()
        expect(page.locator("#pins li", has_text="shelved")).to_contain_text("27 tokens · disk")
        button(page, "shelved").click()
        expect(page.locator(".opening")).to_contain_text("a secret on disk")
        page.keyboard.press("Escape")
        button(fill_pin_form(page, "draft", "a secret draft"), "Close").click()
        with stopped(server.process):
            button(page, "Change key").click()
            expect(form.get_by_label("Text")).to_have_value("")
            assert "secret" not in page.content()

    with Server(chat_model, *flags):
        expect(page.locator("#tree-empty")).to_be_visible()
        expect(page.locator("#status")).to_have_text("live")
        expect(page.locator("#sign-in")).to_be_hidden()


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
