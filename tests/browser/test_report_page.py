import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from report.sample import SPECIAL_CHARACTER_TEXT, Sample, build_run_record
from support.server import ScriptedServer

import voirdire
from voirdire.models.calls import Usage
from voirdire.models.log import Attempt, CallLog
from voirdire.report.html import render_fragment
from voirdire.report.result import Expectation
from voirdire.report.run_directory import save_result

pytestmark = pytest.mark.browser


@pytest.fixture
def show(tab, tmp_path):
    def open_report(result):
        save_result(result, tmp_path)
        tab.goto((tmp_path / "report.html").as_uri())
        tab.wait_for_selector(".item")

    return open_report


def test_the_first_screen_answers_and_nothing_is_fetched(tab, show, expect):
    requests = []
    tab.on("request", lambda request: requests.append(request.url))
    failed = Expectation(name="detection", held=False, detail="too low")
    show(Sample(run=build_run_record(), expectations=[failed], incomplete=["the model is down"]))
    for text in ("the model is down", "detection: too low", "0 accepted", "12 calls", "review RUN"):
        expect(tab.get_by_text(text)).to_be_in_viewport()
    assert len(requests) == 1


def test_a_number_leads_to_its_items_and_their_calls_by_keyboard(tab, show, expect, tmp_path):
    log = CallLog(tmp_path)
    request = json.dumps({"messages": [{"role": "user", "content": "Judge this"}]}).encode()
    log.add("call-a", "small", "here", request, Attempt("It is met.", {}, Usage(1, 5, 5)))
    log.commit()
    log.close()
    show(Sample())
    drawer = tab.get_by_role("dialog")

    (number := tab.locator("td button.figure")).focus()
    tab.keyboard.press("Enter")
    expect(drawer.locator(".item > summary")).to_contain_text(["Summary a", "Summary b"])
    for key in ("Tab", "Enter"):
        tab.keyboard.press(key)
    expect(drawer.locator("mark")).to_have_text("mean\n   of prices")
    expect(drawer.get_by_text("not found above: “never said”")).to_be_visible()
    expect(drawer.locator("del")).to_have_text("mean")
    expect(drawer.locator("ins")).to_have_text("sum")
    for key in ("Tab", "Enter"):
        tab.keyboard.press(key)
    expect(drawer.locator(".call")).to_contain_text(re.compile("Judge this.*It is met", re.DOTALL))
    tab.keyboard.press("Escape")
    expect(number).to_be_focused()


def test_an_audit_answers_on_its_first_screen_and_leads_to_a_call(tab, expect, tmp_path):
    def audit():
        with ScriptedServer() as server:
            return Path(voirdire.audit(tmp_path, **server.options).run.folder)

    voirdire.init(tmp_path, example="questions")
    (tmp_path / "config.json").unlink()
    voirdire.init(tmp_path)
    tab.set_viewport_size({"width": 1280, "height": 800})
    with ThreadPoolExecutor() as thread:  # Playwright has this thread's event loop
        run_directory = thread.submit(audit).result()
    tab.goto((run_directory / "report.html").as_uri())
    for heading in ("be trusted", "Next step"):
        expect(tab.get_by_role("heading", name=heading)).to_be_in_viewport()
    tab.locator("#study-0 td button.figure").first.click()
    drawer = tab.get_by_role("dialog")
    drawer.locator(".item > summary").first.click()
    drawer.locator(".call summary").first.click()
    expect(drawer.locator(".call").first).to_contain_text(
        re.compile("judge.*Prompt.*Reply", re.DOTALL)
    )


def test_text_stays_text(tab, show, expect):
    show(Sample(label=SPECIAL_CHARACTER_TEXT, drafts={"a": SPECIAL_CHARACTER_TEXT}))
    expect(tab.locator(".item pre").first).to_have_text(SPECIAL_CHARACTER_TEXT)
    assert tab.locator("img").count() == 0


def test_a_diff_holds_both_texts_exactly(tab, show):
    show(Sample())
    generator = random.Random(0)
    texts = [
        "".join(generator.choices(["a", "bb", " ", " ", "\n", ".", "🙂", "я"], k=n % 25))
        for n in range(300)
    ]
    pairs = [[before, generator.choice(texts)] for before in texts] + [["a " * 4000, "b " * 4000]]
    rebuilt = tab.evaluate(
        """pairs => pairs.map(([before, text]) => ["ins", "del"].map(tag => {
            const body = renderPassage({text, before, quotes: ["a bb"]}).querySelector("pre");
            body.querySelectorAll(tag).forEach(node => node.remove());
            return body.textContent;
        }))""",
        pairs,
    )
    assert rebuilt == pairs


def test_of_ten_thousand_items_only_those_in_sight_are_drawn(tab, show, expect):
    show(Sample(drafts={str(n): f"draft number {n}." for n in range(10_000)}))
    assert tab.locator("*").count() < 500
    tab.get_by_role("button", name="Show more").click()
    expect(tab.get_by_role("status")).to_have_text("Showing 55 of 10,000")
    tab.get_by_role("searchbox").fill("number 9876.")
    expect(tab.locator(".item")).to_contain_text(["Summary 9876"])


def test_a_phone_never_scrolls_sideways(tab, show):
    tab.set_viewport_size({"width": 360, "height": 700})
    show(Sample(label="long" * 30, drafts={"a": "word" * 100}, run=build_run_record()))
    assert tab.evaluate("document.documentElement.scrollWidth") == 360


def test_a_long_table_shows_its_first_rows_until_expanded(tab, show, expect):
    expectations = [Expectation(name=f"case {n}", held=True, detail="") for n in range(30)]
    show(Sample(expectations=expectations))
    rows = tab.get_by_role("region", name="Declared expectations").locator("tbody tr:visible")
    expect(rows).to_have_count(12)
    tab.get_by_role("button", name="Show all 30 rows").click()
    expect(rows).to_have_count(30)


def test_a_phone_breaks_no_word_in_a_table(tab, show):
    tab.set_viewport_size({"width": 360, "height": 700})
    expectation = Expectation(name="a long name " * 3, held=True, detail="needs_manual_review")
    show(Sample(expectations=[expectation]))
    assert tab.get_by_text("needs_manual_review").evaluate("n => n.getClientRects().length") == 1


def compute_luminance(colour):
    shares = [int(channel) / 255 for channel in re.findall(r"\d+", colour)[:3]]
    r, g, b = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in shares)
    return 0.2126 * r + 0.7152 * g + 0.0722 * b


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_the_contrast_that_wcag_asks_for(tab, show, scheme):
    tab.emulate_media(color_scheme=scheme)
    show(
        Sample(run=build_run_record(), expectations=[Expectation(name="n", held=True, detail="d")])
    )
    paper = compute_luminance(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (paper > 0.5) == (scheme == "light")
    styles = "nodes => nodes.map(node => getComputedStyle(node).color)"
    for ink in map(
        compute_luminance, set(tab.locator("h2, h4, li, p, td, small").evaluate_all(styles))
    ):
        assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5


def test_the_fragment_leaves_the_rest_of_a_notebook_alone(tab, expect):
    colours = "node => JSON.stringify({...getComputedStyle(node)})"
    tab.set_content("<h1 id=own class=note>Notebook</h1>")
    before = tab.locator("#own").evaluate(colours)
    tab.set_content(f"<h1 id=own class=note>Notebook</h1>{render_fragment(Sample())}")
    assert tab.locator("#own").evaluate(colours) == before
    expect(tab.get_by_role("table")).to_contain_text("0/3")


@pytest.fixture
def audit_page(tmp_path):
    voirdire.init(tmp_path / "demo", example="support")
    (tmp_path / "demo/config.json").write_text("{}")
    result = voirdire.audit(tmp_path / "demo", judge=lambda draft: True)
    return Path(result.run.folder, "report.html").as_uri()


def test_one_click_reaches_the_draft_and_one_more_the_transcript(tab, expect, audit_page):
    tab.goto(audit_page)
    tab.locator(".verdict").get_by_role("button").click()
    item = tab.locator("dialog .item[open]")
    expect(item.locator(".passage").first).to_be_visible()
    expect(call := item.locator(".call summary").first).to_contain_text("judge function")
    call.click()
    expect(item.locator(".call").get_by_text("Reply", exact=True)).to_be_visible()


def test_a_phone_shows_the_headline_at_once_and_scrolls_no_table_sideways(tab, expect, audit_page):
    tab.set_viewport_size({"width": 375, "height": 760})
    tab.goto(audit_page)
    for selector in (".verdict", ".next", ".headline .block"):
        expect(tab.locator(selector)).to_be_in_viewport()
    overflow = "nodes => nodes.filter(n => n.scrollWidth > n.clientWidth + 8).map(n => n.ariaLabel)"
    assert tab.locator(".scroll").evaluate_all(overflow) == []


def test_the_next_command_is_copied(tab, expect, tmp_path):
    save_result(Sample(run=build_run_record(folder="my run")), tmp_path)
    tab.context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab.goto((tmp_path / "report.html").as_uri())
    tab.get_by_role("button", name="Copy").click()
    expect(tab.get_by_role("button", name="Copied")).to_be_visible()
    assert tab.evaluate("navigator.clipboard.readText()") == "voirdire review 'my run'"
