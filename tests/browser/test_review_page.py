import json

import pytest
from support.reviewing import send_request, start_review

import voirdire

pytestmark = pytest.mark.browser


@pytest.fixture
def graded(tmp_path):
    """One answer that code accepts, one that it rejects, and two that it defers."""
    replies = ["0.75", "0.5", "Most of it, surely", "Look: <img src=x onerror=alert()>"]
    rows = [{"id": f"r{n}", "gold": "3/4", "response": text} for n, text in enumerate(replies)]
    (tmp_path / "answers.json").write_text(json.dumps(rows))
    voirdire.grade_file(tmp_path / "answers.json", out=tmp_path / "graded.csv")
    return tmp_path / "graded.csv"


@pytest.fixture
def sampled(tmp_path):
    (tmp_path / "rows.csv").write_text("judge,draft\n" + f"4,{'word' * 100}\n5,Short\n")
    voirdire.agree(tmp_path / "rows.csv", out=tmp_path / "run", scale="1-5")
    return tmp_path / "run"


def test_from_a_deferred_answer_through_a_decision_to_changed_figures(tab, expect, graded):
    with start_review(graded, "--who", "ada") as (_, address):
        tab.goto(address)
        expect(tab.locator("main")).to_contain_text("Most of it, surely")
        tab.keyboard.press("2")
        expect(tab.locator("#tally")).to_contain_text("1 of 2 decided")
        expect(tab.locator("main")).to_contain_text("<img src=x")
        assert (voirdire.load_run(graded).by_people, tab.locator("img").count()) == (
            {0: "reject"},
            0,
        )

        tab.keyboard.press("u")
        expect(tab.locator("#tally")).to_contain_text("0 of 2 decided")
        tab.keyboard.press("n")
        tab.keyboard.type("1 or 2? Near enough\n1")
        expect(tab.locator("#tally")).to_contain_text("1 of 2 decided")
        tab.keyboard.press("2")
        expect(tab.get_by_text("Nothing is waiting")).to_be_visible()

        with tab.context.expect_page() as opened:
            tab.get_by_role("link", name="Open the report").click()
        report = opened.value
        expect(report.get_by_text("people decided").locator("..")).to_contain_text("2/4")
        decided = report.get_by_role("row", name="Near enough")
        for beside in (voirdire.grade("Most of it, surely", "3/4").explanation, "accept", "ada"):
            expect(decided).to_contain_text(beside)


def test_a_blind_question_is_scored_before_the_judges_level_shows(tab, expect, sampled):
    with start_review(sampled) as (_, address):
        tab.set_viewport_size({"width": 360, "height": 700})
        tab.goto(address)
        expect(tab.get_by_text("This one is blind")).to_be_visible()
        expect(tab.get_by_role("link")).to_be_hidden()
        for _ in range(2):
            assert tab.evaluate("document.documentElement.scrollWidth") == 360
            with tab.expect_response(lambda response: "/state" in response.url):
                tab.keyboard.press("s")
        tab.get_by_role("button", name="2", exact=True).click()
        expect(tab.locator("#outcome")).to_have_text("You chose “2”.")
        tab.keyboard.press("r")
        expect(tab.locator("#outcome")).to_contain_text("The machine said: ")
        assert list(voirdire.load_run(sampled).labelled_in_review.values()) == [2]


def test_a_decision_after_the_server_died_is_not_shown_as_stored(tab, expect, graded):
    with start_review(graded) as (process, address):
        tab.goto(address)
        expect(tab.locator("#tally")).to_contain_text("0 of 2")
        process.kill()
        process.wait()
        tab.keyboard.press("1")
        expect(tab.get_by_role("alert")).to_contain_text("has stopped")
        expect(tab.locator("#tally")).to_contain_text("0 of 2")


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_double_click_makes_one_decision(tab, expect, graded):
    with start_review(graded) as (_, url):
        tab.goto(url)
        center = get_center(button := tab.get_by_role("button", name="accept"))
        button.click()
        expect(tab.locator("#tally")).to_contain_text("1 of 2")
        expect(button).to_be_enabled()
        tab.mouse.move(*center)
        tab.mouse.down(click_count=2)
        tab.mouse.up(click_count=2)
        with tab.expect_response(lambda response: "/state" in response.url):
            tab.keyboard.press("s")
        assert len(voirdire.load_run(graded).rulings) == 1


@pytest.mark.parametrize("width", [360, 1200])
def test_undo_never_moves_under_a_choice_and_restores_the_note(tab, expect, graded, width):
    with start_review(graded) as (_, url):
        tab.set_viewport_size({"width": width, "height": 700})
        tab.goto(url)
        center = get_center(button := tab.get_by_role("button", name="accept"))
        for count in (1, 2):
            assert get_center(button) == center
            tab.locator("#note").fill(f"note {count}")
            button.click()
            expect(tab.locator("#tally")).to_contain_text(f"{count} of 2")
        assert not tab.evaluate(
            "([x, y]) => !!document.elementFromPoint(x, y).closest('button')", center
        )
        tab.reload()
        tab.get_by_role("button", name="Undo").click()
        expect(tab.locator("#note")).to_have_value("note 2")


def test_a_tie_is_shown_and_settled(tab, expect, graded):
    with start_review(graded, "--who", "bo") as (_, url):
        for _ in range(2):
            question_id = send_request(url, "state")["question"]["id"]
            send_request(url, "decide", question=question_id, choice="reject", note="Too vague")
    with start_review(graded, "--who", "ada", "--second-opinion") as (_, url):
        tab.goto(url)
        tab.get_by_role("button", name="accept").click()
        expect(tab.locator("main")).to_contain_text("<img src=x")
        tab.keyboard.press("2")
        expect(tab.locator("#tie")).to_contain_text("bo: reject (Too vague)")
        tab.keyboard.press("1")
        expect(tab.get_by_text("Nothing is waiting")).to_be_visible()
    assert voirdire.load_run(graded).by_people == {0: "accept", 1: "reject"}


def test_an_open_page_follows_a_new_grading(tab, expect, graded):
    answers = graded.with_name("answers.json")
    with start_review(graded) as (_, url):
        tab.goto(url)
        expect(tab.locator("main")).to_contain_text("Most of it, surely")
        answers.write_text(answers.read_text().replace("surely", "perhaps"))
        voirdire.grade_file(answers, out=graded)
        tab.keyboard.press("1")
        expect(tab.get_by_role("alert")).to_contain_text("Not stored")
        expect(tab.locator("main")).to_contain_text("Most of it, perhaps")
    assert voirdire.load_run(graded).rulings == []


def test_a_decision_after_a_reveal_is_marked_as_not_blind(tab, expect, sampled):
    with start_review(sampled) as (_, url):
        tab.goto(url)
        tab.get_by_role("button", name="2", exact=True).click()
        tab.get_by_role("button", name="Reveal").click()
        expect(tab.locator("#outcome")).to_contain_text("The machine said: ")
        tab.keyboard.press("u")
        expect(tab.locator("#machine")).to_contain_text("marked as not blind")
        tab.keyboard.press("4")
        expect(tab.locator("#outcome")).to_contain_text("(not blind)")
    result = voirdire.load_run(sampled)
    assert [(r.decision.choice, r.decision.blind) for r in result.rulings] == [
        ("2", True),
        ("4", False),
    ]
    assert list(result.labelled_in_review.values()) == [2]
    assert "Not blind: 1 decision" in str(result)
